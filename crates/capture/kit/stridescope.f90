! Named regions for stridescope. Compile this file before your own, and link with $(stridescope flags).
! Without the profiler these are no-ops.
module stridescope
  use, intrinsic :: iso_c_binding, only: c_char, c_int, c_int64_t, c_size_t
  implicit none
  private
  public :: stridescope_region_begin, stridescope_region_end, stridescope_read_counters

  interface
    subroutine begin_region(name, bytes) bind(c, name="stridescope_region_begin_n")
      import :: c_char, c_size_t
      character(kind=c_char), intent(in) :: name(*)
      integer(c_size_t), value :: bytes
    end subroutine

    subroutine end_region(name, bytes) bind(c, name="stridescope_region_end_n")
      import :: c_char, c_size_t
      character(kind=c_char), intent(in) :: name(*)
      integer(c_size_t), value :: bytes
    end subroutine

    integer(c_int) function read_totals(values, capacity) bind(c, name="stridescope_read_counters")
      import :: c_int, c_int64_t
      integer(c_int64_t), intent(inout) :: values(*)
      integer(c_int), value :: capacity
    end function
  end interface

contains

  ! Trailing blanks are not part of a name.
  subroutine stridescope_region_begin(name)
    character(*), intent(in) :: name
    call begin_region(name, len_trim(name, c_size_t))
  end subroutine

  subroutine stridescope_region_end(name)
    character(*), intent(in) :: name
    call end_region(name, len_trim(name, c_size_t))
  end subroutine

  ! Fills in the calling thread's running totals, and returns how many events there are.
  integer function stridescope_read_counters(values)
    integer(c_int64_t), intent(inout) :: values(:)
    stridescope_read_counters = read_totals(values, size(values, kind=c_int))
  end function
end module
