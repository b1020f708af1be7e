// Calls libgomp as GCC 16 does for `iterator` clauses, and with maps that no compiler is known to emit.
// Without a device, libgomp ignores them all.
#include <stdint.h>
#include <stdlib.h>
enum { ROWS = 4, ROW_BYTES = 4096 * 8, TO = 0x301, FROM = 0x302, ATTACH = 0x350 };
void GOMP_target_enter_exit_data(int, size_t, void **, size_t *, unsigned short *, unsigned, void **);
void GOMP_target_update_ext(int, size_t, void **, size_t *, unsigned short *, unsigned, void **);

#define CALL(function, address, size, kind) \
  function(-1, 1, (void *[]){address}, (size_t[]){size}, (unsigned short[]){kind}, 0, 0)

int main(void) {
  void *rows[ROWS], *sections[1 + 2 * ROWS] = {(void *)ROWS}, *pointers[1 + 2 * ROWS] = {(void *)ROWS};
  for (int i = 0; i < ROWS; i++) {
    sections[1 + 2 * i] = rows[i] = calloc(1, ROW_BYTES);
    sections[2 + 2 * i] = (void *)ROW_BYTES;
    pointers[1 + 2 * i] = &rows[i];
  }
  void *addresses[] = {sections, pointers}, *long_list[] = {(void *)(1l << 40)};
  size_t sizes[] = {SIZE_MAX, SIZE_MAX};
  GOMP_target_enter_exit_data(-1, 2, addresses, sizes, (unsigned short[]){TO, ATTACH}, 0, 0); // @enter
  CALL(GOMP_target_update_ext, sections, SIZE_MAX, FROM); // @update
  CALL(GOMP_target_enter_exit_data, rows, sizeof rows, 0x335); // @unknown_kind
  CALL(GOMP_target_enter_exit_data, rows, -8, TO); // @negative_size
  CALL(GOMP_target_enter_exit_data, long_list, SIZE_MAX, TO); // @unreadable_list
  return 0;
}
