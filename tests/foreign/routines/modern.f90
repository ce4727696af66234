! Routines in free form, for the tests and the benchmark of derivatives="source".
module column
  implicit none
  integer, parameter :: dp = kind(1.0d0)
  real(dp) :: weights(3) = [0.25_dp, 0.5_dp, 0.25_dp]
  type :: soil
    real(dp) :: alpha = 1.5_dp, n = 1.8_dp
    integer :: power = 2
  end type
contains
  elemental real(dp) function conductivity(s, head)
    type(soil), intent(in) :: s
    real(dp), intent(in) :: head
    conductivity = (1 + (s%alpha * abs(head))**s%n)**(1 / s%n - 1)
    conductivity = conductivity**s%power
  end function

  subroutine richards(head, tendency)
    real(dp), intent(in) :: head(:)
    real(dp), intent(out) :: tendency(:)
    real(dp), allocatable :: k(:), flux(:)
    type(soil) :: s
    integer :: n
    n = size(head)
    k = conductivity(soil(), head)
    s%power = s%power + int(sum(weights))
    k = k + conductivity(s, head)
    allocate(flux(0:n), source=0.0_dp)
    flux(1:n-1) = -(k(2:) + k(:n-1)) / 2 * (head(2:) - head(:n-1) + 1)
    where (flux > 0.5_dp) flux = 0.5_dp + (flux - 0.5_dp)**2
    tendency = flux(:n-1) - flux(1:)
  end subroutine

  subroutine rates(n, t, y, dydt)
    integer, intent(in) :: n
    real(dp), intent(in) :: t, y(n)
    real(dp), intent(out) :: dydt(n)
    integer :: i
    do i = 1, n
      select case (mod(i, 3))
      case (0)
        dydt(i) = -exp(-1 / t) * y(i) * y(i - 1)
      case (1)
        dydt(i) = sign(y(i)**2, y(i) - t)
      case default
        dydt(i) = max(y(i), t) * weights(2)
      end select
    end do
  end subroutine

  subroutine von_mises(strain, stress)
    real(dp), intent(in) :: strain(3, 3)
    real(dp), intent(out) :: stress(3, 3)
    real(dp) :: e(3, 3), unit(3, 3), pressure
    unit = reshape([1, 0, 0, 0, 1, 0, 0, 0, 1], [3, 3])
    e = (matmul(transpose(strain), strain) - unit) / 2
    pressure = sum(e * unit) / 3
    stress = e - pressure * unit
    stress = stress / max(1.0_dp, norm2(stress)) + pressure * unit
  end subroutine

  function smoothed(a) result(b)
    real(dp), intent(in) :: a(:, :)
    real(dp) :: b(size(a, 1)), row(size(a, 1))
    integer :: at(1)
    row = sum(a, dim=2) / maxval(a) + product(a(1:2, 1))
    if (any(row /= row)) error stop "not a number"
    at = maxloc(row)
    b = weights(1) * cshift(row, -1) + weights(2) * row + weights(3) * eoshift(row, 1)
    b(at(1)) = dot_product(b, row) / count(a > 0) + minval(row, mask=row > 1)
    call square(b(::2), (size(b) + 1) / 2)
  end function

  subroutine square(x, n)
    integer :: n
    real(dp) :: x(n)
    x = x(n:1:-1)**2
  end subroutine
end module
