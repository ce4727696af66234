"""Densities, distribution functions and quantiles, under SciPy's names and signatures."""

from ferrule.scipy.stats import continuous, discrete, multivariate
from ferrule.scipy.stats.distribution import as_module, publish

__all__ = [
    "bernoulli",
    "beta",
    "betabinom",
    "binom",
    "cauchy",
    "chi2",
    "dirichlet",
    "expon",
    "gamma",
    "gennorm",
    "geom",
    "gumbel_l",
    "gumbel_r",
    "halfnorm",
    "invgamma",
    "laplace",
    "logistic",
    "lognorm",
    "multinomial",
    "multivariate_normal",
    "nbinom",
    "norm",
    "pareto",
    "poisson",
    "t",
    "truncnorm",
    "uniform",
    "vonmises",
    "weibull_min",
]

beta = publish("beta", continuous.Beta())
cauchy = publish("cauchy", continuous.Cauchy())
chi2 = publish("chi2", continuous.ChiSquared())
expon = publish("expon", continuous.Exponential())
gamma = publish("gamma", continuous.Gamma())
gennorm = publish("gennorm", continuous.GeneralisedNormal())
gumbel_l = publish("gumbel_l", continuous.LeftGumbel())
gumbel_r = publish("gumbel_r", continuous.RightGumbel())
halfnorm = publish("halfnorm", continuous.HalfNormal())
invgamma = publish("invgamma", continuous.InverseGamma())
laplace = publish("laplace", continuous.Laplace())
logistic = publish("logistic", continuous.Logistic())
lognorm = publish("lognorm", continuous.LogNormal())
norm = publish("norm", continuous.Normal())
pareto = publish("pareto", continuous.Pareto())
t = publish("t", continuous.Student())
truncnorm = publish("truncnorm", continuous.TruncatedNormal())
uniform = publish("uniform", continuous.Uniform())
vonmises = publish("vonmises", continuous.VonMises())
weibull_min = publish("weibull_min", continuous.Weibull())

bernoulli = publish("bernoulli", discrete.Bernoulli())
betabinom = publish("betabinom", discrete.BetaBinomial())
binom = publish("binom", discrete.Binomial())
geom = publish("geom", discrete.Geometric())
nbinom = publish("nbinom", discrete.NegativeBinomial())
poisson = publish("poisson", discrete.Poisson())

dirichlet = as_module("dirichlet", logpdf=multivariate.dirichlet_logpdf)
multinomial = as_module("multinomial", logpmf=multivariate.multinomial_logpmf)
multivariate_normal = as_module("multivariate_normal", logpdf=multivariate.normal_logpdf)
