! Allocatables and derived types. "expect VARIABLE | TYPE | FIELD" gives the names of what its line accesses.
module state
  implicit none
  type :: cell_t
    real(8) :: rho, energy
  end type
  type :: mesh_t
    integer :: n
    real(8), allocatable :: flux(:), area(:, :)
  end type
  real(8), allocatable :: field(:)
  integer :: lookup(600)
contains
  subroutine setup(n, m)
    integer, intent(in) :: n
    type(mesh_t), intent(inout) :: m
    allocate(m%flux(n), &
             m%area(n, 2))
  end subroutine
  subroutine make_array(x, n)
    real, allocatable, intent(out) :: x(:)
    integer, intent(in) :: n
    allocate(x(n))
  end subroutine
end module

program data
  use state
  implicit none
  real, allocatable :: a(:), b(:), c(:)
  real(8), pointer :: p(:)
  type(cell_t), allocatable :: cells(:)
  type(mesh_t) :: mesh, other
  integer :: i, n
  real(8) :: u, v
  common /shared/ u(600), v(600)
  n = 600 - command_argument_count()
  allocate(a(n), b(n)); allocate(cells(n), field(n), p(n))
  call make_array(c, n)
  call setup(n, mesh)
  call setup(n, other)
  do i = 1, n; a(i) = i; end do ! expect a | real(kind=4) |
  do i = 1, n; b(i) = i; end do ! expect b | real(kind=4) |
  do i = 1, n; c(i) = i; end do ! expect c | real(kind=4) |
  do i = 1, n; p(i) = i; end do ! expect p | real(kind=8) |
  do i = 1, n; field(i) = i; end do ! expect field | real(kind=8) |
  do i = 1, n; cells(i)%energy = i; end do ! expect cells | cell_t | energy
  do i = 1, n; mesh%flux(i) = i; end do ! expect mesh%flux | real(kind=8) |
  do i = 1, n; other%area(i, 2) = i; end do ! expect other%area | real(kind=8) |
  do i = 1, n; lookup(i) = i; end do ! expect lookup | integer(kind=4) |
  do i = 1, n; v(i) = i; end do ! expect v | real(kind=8) |
  i = n / 2
  print *, a(i), b(i), c(i), p(i), field(i), cells(i)%energy, mesh%flux(i), other%area(i, 2), lookup(i), v(i)
end program
