! Loops with known counts. Each marker is followed by the entries, iterations and flops of its loop.
module kernels
contains
  subroutine smooth(a, b, n)
    integer :: n, i, j
    real(8) :: a(n, n), b(n, n)
    do j = 2, n - 1 ! @columns 5 295 0
      do i = 2, n - 1 ! @column 295 17405 34810
        a(i, j) = 0.5d0 * (b(i - 1, j) + b(i + 1, j))
      end do
    end do
  end subroutine

  subroutine accumulate(a, b, n, total)
    integer :: n, i
    real(8) :: a(n), b(n), total
    do i = 1, n ! @dot 5 305 610
      total = total + a(i) * b(i)
    end do
  end subroutine

  subroutine add_arrays(a, b, n)
    integer :: n, j
    real(8) :: a(n, n), b(n, n)
    do j = 1, n ! @sections 5 305 0
      a(:, j) = a(:, j) + b(:, 1) ! @section 305 18605 18605
    end do
    a = a * b ! @whole 5 18605 18605
  end subroutine

  ! With no remainder, execution enters a threaded copy of the outer loop in its middle.
  subroutine halve_rows(a, b, n)
    integer :: n, i, j
    real(8) :: a(n, n), b(n, n)
    do j = 1, n ! @even_rows 5 300 0
      do i = 1, n ! @even_row 300 18000 36000
        a(i, j) = a(i, j) * b(i, j) + b(i, 1)
      end do
    end do
  end subroutine

  subroutine scale_in_parallel(a, b, n)
    integer :: n, i, j
    real(8) :: a(n, n), b(n, n)
    !$omp parallel do num_threads(2)
    do j = 1, n ! @parallel_outer 5 305 0
      do i = 1, n ! @parallel_inner 305 18605 18605
        a(i, j) = 3 * b(i, j)
      end do
    end do
  end subroutine
end module

program counts
  use kernels
  integer, volatile :: length = 61
  real(8), allocatable :: a(:, :), b(:, :)
  real(8) :: total = 0
  integer :: step, n
  n = length
  allocate(a(n, n), b(n, n), source=1d0)
  do step = 1, n / 12 ! @steps 1 5 0
    call smooth(a, b, n)
    call accumulate(a, b, n, total)
    call add_arrays(a, b, n)
    call halve_rows(a, b, n - 1)
    call scale_in_parallel(a, b, n)
  end do
  print *, total, a(2, 2)
end program
