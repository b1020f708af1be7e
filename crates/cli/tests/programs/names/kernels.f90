! Three kernels in a row, with no data region, on the arrays of one allocate statement.
program kernels
  integer, parameter :: n = 400000
  real, allocatable :: a(:), b(:)
  integer :: i
  allocate(a(n), b(n)); call random_number(a); b = 0
  !$omp target teams distribute parallel do
  do i = 1, n
    b(i) = a(i)
  end do
  !$omp target teams distribute parallel do
  do i = 1, n
    b(i) = 2 * b(i)
  end do
  !$omp target teams distribute parallel do
  do i = 1, n
    a(i) = b(i)
  end do
  print *, a(1) >= 0
end program
