! The mistakes of mistakes.c, in OpenACC.
program mistakes
  use openacc
  implicit none
  integer, parameter :: n = 4096, steps = 10, tiny_count = 200
  real(8), allocatable :: table(:), out(:)
  real(8) :: scratch(n), residual
  character(16) :: name
  logical :: is_fixed
  integer :: i, step

  allocate(table(n), &
           out(n))
  table = [(i, i = 1, n)]
  out = -table
  call get_command_argument(1, name)
  step = 1
  is_fixed = command_argument_count() > 1

  select case (name)
  case ('duplicate')
    !$acc data copy(out)
    if (is_fixed) call acc_copyin(table)
    do step = 1, steps
      !$acc parallel loop copyin(table) ! @duplicate
      do i = 1, n
        out(i) = out(i) + table(i)
      end do
    end do
    if (is_fixed) call acc_delete(table)
    !$acc end data
  case ('round_trip')
    !$acc data copy(out) if(is_fixed)
    do step = 1, steps
      !$acc parallel loop ! @round_trip
      do i = 1, n
        out(i) = out(i) + 1
      end do
    end do
    !$acc end data
  case ('unused')
    !$acc enter data create(table)
    !$acc update device(table) if(.not. is_fixed) ! @unused
    table(7) = -1
    !$acc update device(table) async(1) wait(2, 3)
    !$acc parallel loop present(table) copyout(out) async(step) wait(1)
    do i = 1, n
      out(i) = 3 * table(i)
    end do
    !$acc wait
    !$acc exit data delete(table) finalize
  case ('allocation')
    !$acc data copy(out)
    !$acc data create(scratch) if(is_fixed)
    do step = 1, steps
      !$acc parallel loop create(scratch) ! @allocation
      do i = 1, n
        scratch(i) = i
        out(i) = out(i) + scratch(i)
      end do
    end do
    !$acc end data
    !$acc end data
  case ('tiny')
    !$acc data create(table)
    do i = 1, merge(0, tiny_count, is_fixed)
      !$acc update device(table(i:i)) ! @tiny
    end do
    !$acc update device(table(1:tiny_count)) if(is_fixed)
    !$acc parallel loop copyout(out(1:tiny_count))
    do i = 1, tiny_count
      out(i) = 2 * table(i)
    end do
    !$acc end data
  case ('correct')
    !$acc data create(table) copy(out)
    do step = 1, 5 * steps
      residual = 0
      table(mod(step * 977, n) + 1) = step / 7d0
      !$acc update device(table)
      !$acc parallel loop reduction(+: residual)
      do i = 1, n
        out(i) = out(i) + table(i)
        residual = residual + out(i)
      end do
    end do
    !$acc end data
  end select
  print *, out(7)
end program
