"""Integrals of samples, of functions, and of ordinary differential equations."""

from ferrule.scipy.integrate.ivp import solve_ivp
from ferrule.scipy.integrate.ode import odeint
from ferrule.scipy.integrate.quadrature import quad
from ferrule.scipy.integrate.samples import cumulative_trapezoid, simpson, trapezoid

__all__ = ["cumulative_trapezoid", "odeint", "quad", "simpson", "solve_ivp", "trapezoid"]
