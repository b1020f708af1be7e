! A module procedure with a parallel loop, under two callers.
module solver
contains
  subroutine relax(values, sweeps) ! @relax
    real(8) :: values(:)
    integer :: sweeps, sweep, index
    do sweep = 1, sweeps
      !$omp parallel do num_threads(2)
      do index = 1, size(values)
        values(index) = sqrt(values(index)) / 3 + 1
      end do
    end do
  end subroutine
end module

program calls
  use solver
  real(8), allocatable :: values(:)
  allocate (values(2000000), source=1d0)
  call relax(values, 30)
  print *, values(1)
end program
