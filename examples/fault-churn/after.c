// Blurs the frames of a video. One scratch image serves all frames.
#include <stdio.h>
#include <stdlib.h>

enum { WIDTH = 4096, HEIGHT = 2160, FRAMES = 24 };

static void blur_image(unsigned char *image, int *sums) {
    for (int i = 1; i < WIDTH * HEIGHT - 1; i++)
        sums[i] = image[i - 1] + 2 * image[i] + image[i + 1];
    for (int i = WIDTH + 1; i < WIDTH * (HEIGHT - 1) - 1; i++)
        image[i] = (sums[i - WIDTH] + 2 * sums[i] + sums[i + WIDTH]) / 16;
}

int main(void) {
    unsigned char *image = malloc(WIDTH * HEIGHT);
    int *sums = malloc(sizeof(int) * WIDTH * HEIGHT);
    for (int i = 0; i < WIDTH * HEIGHT; i++)
        image[i] = i % 251;

    long brightness = 0;
    for (int frame = 0; frame < FRAMES; frame++) {
        blur_image(image, sums);
        for (int x = 0; x < WIDTH; x++)
            brightness += image[HEIGHT / 2 * WIDTH + x];
    }
    printf("brightness %ld\n", brightness);
}
