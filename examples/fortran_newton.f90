! Follows the solutions of Bratu's problem. fortran_newton.py writes the module bratu.
program newton
  use bratu
  implicit none
  integer(c_int64_t), parameter :: n = 100  ! 99 points, and the rate
  real(c_double) :: state(n), change(n), matrix(n, n), peak
  integer :: step, iteration

  state = 0
  do step = 1, 40
    peak = 0.15_c_double * step
    do iteration = 1, 20
      call check(bratu_residual(state, peak, change, n))
      call check(bratu_jacobian(state, peak, matrix, n))
      call solve(matrix, change)
      state = state - change
      if (maxval(abs(change)) < 1e-10_c_double) exit
    end do
    if (iteration > 20) error stop "Newton's method did not converge"
    print "(2es24.15, i4)", peak, state(n), iteration
  end do

contains

  subroutine check(status)
    integer(c_int), intent(in) :: status
    if (status /= 0) error stop bratu_error(status)
  end subroutine

  ! Gaussian elimination with row exchanges. The solution replaces b.
  subroutine solve(a, b)
    real(c_double), intent(inout) :: a(:, :), b(:)
    integer :: j, k, pivot
    do k = 1, size(b)
      pivot = k - 1 + maxloc(abs(a(k:, k)), 1)
      if (pivot /= k) then
        a([k, pivot], :) = a([pivot, k], :)
        b([k, pivot]) = b([pivot, k])
      end if
      a(k + 1:, k) = a(k + 1:, k) / a(k, k)
      do j = k + 1, size(b)
        a(k + 1:, j) = a(k + 1:, j) - a(k + 1:, k) * a(k, j)
      end do
      b(k + 1:) = b(k + 1:) - a(k + 1:, k) * b(k)
    end do
    do k = size(b), 1, -1
      b(k) = b(k) / a(k, k)
      b(:k - 1) = b(:k - 1) - a(:k - 1, k) * b(k)
    end do
  end subroutine

end program
