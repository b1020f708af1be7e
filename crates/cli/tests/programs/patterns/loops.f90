! The loops of loops.c in Fortran. Usage: loops ROUNDS
module kernels
  implicit none
  integer, parameter :: total = 2**19, row_length = 9
  type particle
    real(8) :: mass, padding(7)
  end type
  type node
    type(node), pointer :: next
    integer(8) :: value, padding(6)
  end type
  type link
    type(node), pointer :: to
  end type
  real(8) :: table(0:total - 1)
contains
  subroutine scale_forwards(out, in)
    real(8) :: out(:), in(:)
    out = 2 * in ! @forwards
  end subroutine

  subroutine add_backwards(out, in, n)
    integer :: n, out(n), in(n), i
    do i = n, 1, -1
      out(i) = in(i) + 7 ! @backwards
    end do
  end subroutine

  real(8) function sum_field(particles)
    type(particle) :: particles(:)
    sum_field = sum(particles%mass) ! @field
  end function

  real(8) function sum_column(matrix, side, i)
    integer :: side, i, j
    real(8) :: matrix(side, side)
    sum_column = 0
    do j = 1, side
      sum_column = sum_column + matrix(i, j) ! @column
    end do
  end function

  subroutine gather_elements(out, in, index, n)
    integer :: n, index(n)
    real(8) :: out(n), in(n)
    out = in(index) ! @gather
  end subroutine

  subroutine scatter_elements(out, in, index, n)
    integer :: n, index(n), i
    real(8) :: out(n), in(n)
    do i = 1, n
      out(index(i)) = in(i) ! @scatter
    end do
  end subroutine

  subroutine gather_sorted(out, in, index, n)
    integer :: n, index(n), i
    real(8) :: out(n), in(n)
    do i = 1, n
      out(i) = in(index(i)) + 1 ! @sorted
    end do
  end subroutine

  real(8) function sum_hashed(n)
    integer :: n
    integer(8) :: i, h
    sum_hashed = 0
    do i = 1, n
      h = i * 2654435761_8
      h = ieor(h, shiftr(h, 13))
      sum_hashed = sum_hashed + table(iand(h, total - 1_8)) ! @hash
    end do
  end function

  integer(8) function sum_list(head)
    type(node), pointer :: head, current
    sum_list = 0
    current => head
    do while (associated(current))
      sum_list = sum_list + current%value ! @list_value
      current => current%next ! @list
    end do
  end function

  subroutine multiply_sparse(y, start, columns, values, x, rows)
    integer :: rows, start(0:rows), columns(*), row, k
    real(8) :: y(rows), values(*), x(*), sum
    do row = 1, rows
      sum = 0
      do k = start(row - 1) + 1, start(row)
        sum = sum + values(k) * x(columns(k)) ! @sparse
      end do
      y(row) = sum
    end do
  end subroutine

  real(8) function gather_short_rows(in, index, n, length)
    integer :: n, length, index(n), i, k, row
    real(8) :: in(16, *)
    gather_short_rows = 0
    do i = 1, n
      row = (index(i) + 15) / 16
      do k = 1, length
        gather_short_rows = gather_short_rows + in(k, row) ! @short_gather
      end do
    end do
  end function

  real(8) function sum_short_rows(in, rows, length)
    integer :: rows, length, i, k
    real(8) :: in(8, rows)
    sum_short_rows = 0
    do i = 1, rows
      do k = 1, length
        sum_short_rows = sum_short_rows + in(k, i) ! @short_rows
      end do
    end do
  end function

  integer function draw_below(limit)
    integer :: limit
    integer(8), save :: state = 1
    state = mod(state * 48271, 2147483647_8)
    draw_below = int(mod(state, int(limit, 8)))
  end function
end module

program loops
  use kernels
  implicit none
  ! The compiler must not know the sizes.
  integer, volatile :: n = total, side = 1024, length = 6
  real(8), allocatable :: in(:), out(:), matrix(:)
  integer, allocatable :: integers(:), identity(:), shuffled(:), start(:)
  type(particle), allocatable :: particles(:)
  type(link), allocatable :: nodes(:)
  type(node), pointer :: head => null()
  character(16) :: argument
  integer :: i, other, round, rounds, rows
  real(8) :: checksum = 0

  rows = n / row_length
  allocate(in(n), source=1.5d0) ! @in
  allocate(out(n), source=0d0) ! @out
  allocate(integers(n), source=0) ! @integers
  allocate(identity(n)) ! @identity
  allocate(shuffled(n), source=0) ! @shuffled
  allocate(start(0:rows), source=0)
  allocate(matrix(side * side), source=0.5d0) ! @matrix
  allocate(particles(n / 2)) ! @particles
  allocate(nodes(n / 4))
  particles%mass = 2
  table = 1
  do i = 1, n
    other = draw_below(i) + 1
    shuffled(i) = shuffled(other)
    shuffled(other) = i
    identity(i) = i
  end do
  do i = 1, rows
    start(i) = i * row_length - merge(draw_below(row_length), 0, i < rows)
  end do
  do i = 1, n / 4
    allocate(nodes(i)%to) ! @nodes
  end do
  do i = 1, n
    if (shuffled(i) <= n / 4) then
      nodes(shuffled(i))%to = node(head, 1, 0)
      head => nodes(shuffled(i))%to
    end if
  end do

  call get_command_argument(1, argument)
  read (argument, *) rounds
  do round = 1, rounds
    call scale_forwards(out, in)
    call add_backwards(integers, identity, n)
    checksum = checksum + sum_field(particles)
    do i = 1, side
      checksum = checksum + sum_column(matrix, side, i)
    end do
    call gather_elements(out, in, shuffled, n)
    call scatter_elements(out, in, shuffled, n)
    call gather_sorted(out, in, identity, n)
    checksum = checksum + sum_hashed(n) + sum_list(head)
    call multiply_sparse(out, start, shuffled, matrix, in, rows)
    checksum = checksum + gather_short_rows(in, shuffled, n / 8, length) + sum_short_rows(in, n / 8, length)
  end do
  print *, checksum, out(n / 2), integers(n / 2)
end program
