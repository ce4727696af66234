"""Densities, distribution functions and quantiles, under SciPy's names and signatures."""

from ferrule.scipy.stats import continuous, discrete, elementary, multivariate, normal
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
cauchy = publish("cauchy", elementary.Cauchy())
chi2 = publish("chi2", continuous.ChiSquared())
expon = publish("expon", elementary.Exponential())
gamma = publish("gamma", continuous.Gamma())
gennorm = publish("gennorm", continuous.GeneralisedNormal())
gumbel_l = publish("gumbel_l", elementary.LeftGumbel())
gumbel_r = publish("gumbel_r", elementary.RightGumbel())
halfnorm = publish("halfnorm", normal.HalfNormal())
invgamma = publish("invgamma", continuous.InverseGamma())
laplace = publish("laplace", elementary.Laplace())
logistic = publish("logistic", elementary.Logistic())
lognorm = publish("lognorm", normal.LogNormal())
norm = publish("norm", normal.Normal())
pareto = publish("pareto", elementary.Pareto())
t = publish("t", continuous.Student())
truncnorm = publish("truncnorm", normal.TruncatedNormal())
uniform = publish("uniform", elementary.Uniform())
vonmises = publish("vonmises", continuous.VonMises())
weibull_min = publish("weibull_min", elementary.Weibull())

bernoulli = publish("bernoulli", discrete.Bernoulli())
betabinom = publish("betabinom", discrete.BetaBinomial())
binom = publish("binom", discrete.Binomial())
geom = publish("geom", discrete.Geometric())
nbinom = publish("nbinom", discrete.NegativeBinomial())
poisson = publish("poisson", discrete.Poisson())

dirichlet = as_module(
    "dirichlet", logpdf=multivariate.dirichlet_logpdf, pdf=multivariate.dirichlet_pdf
)
multinomial = as_module(
    "multinomial", logpmf=multivariate.multinomial_logpmf, pmf=multivariate.multinomial_pmf
)
multivariate_normal = as_module(
    "multivariate_normal", logpdf=multivariate.normal_logpdf, pdf=multivariate.normal_pdf
)
