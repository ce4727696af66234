/* Routines in the styles of real codes, for the tests and the benchmark of derivatives="source". */
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Peng and Robinson's equation of state, for a gas with the critical point and acentric factor c. */
void peng_robinson(double rho, double t, const double *c, double *p, double *e, int *status) {
    const double r = 8.314462618;
    if (rho <= 0 || t <= 0) { *status = 1; return; }
    double kappa = 0.37464 + 1.54226 * c[2] - 0.26992 * pow(c[2], 2);
    double root = 1 + kappa * (1 - sqrt(t / c[0]));
    double a = 0.45724 * r * r * c[0] * c[0] / c[1], b = 0.0778 * r * c[0] / c[1], v = 1 / rho;
    *p = r * t / (v - b) - a * root * root / (v * v + 2 * b * v - b * b);
    *e = 1.5 * r * t - a * root * (1 + kappa) / (2 * M_SQRT2 * b)
                           * log((v + (1 + M_SQRT2) * b) / (v + (1 - M_SQRT2) * b));
}

/* A fit over water and another over ice, from a table of coefficients. */
double vapour_pressure(double t) {
    static const double fit[2][4] = {{-2.9, 1.4, -0.21, 0.013}, {-3.3, 1.9, -0.35, 0.02}};
    const double *c = fit[t < 1];
    double sum = 0;
    for (int i = 3; i >= 0; i--) sum = sum * t + c[i];
    return exp(sum / t) * (t < 1 ? 1 : 1 + 0.01 * log(t));
}

struct reaction { int first, second, product; double factor, exponent, energy; };
static const struct reaction network[] = {
    {0, 1, 2, 2.0, 0.5, 1.1}, {2, 2, 3, 0.7, -1.0, 0.3}, {3, 0, 4, 1.3, 0.0, 2.0},
    {4, 1, 0, 0.4, 1.5, 0.8}, {1, 3, 2, 3.1, 0.2, 1.7},
};

void mass_action(double t, const double *y, double *rates) {
    memset(rates, 0, 5 * sizeof *rates);
    for (const struct reaction *r = network; r != network + 5; r++) {
        double q = r->factor * pow(t, r->exponent) * exp(-r->energy / t) * y[r->first] * y[r->second];
        rates[r->first] -= q, rates[r->second] -= q, rates[r->product] += q;
    }
}

static double limiter(int kind, double a, double b) {
    if (a * b <= 0) return 0;
    switch (kind) {
    case 0: return fabs(a) < fabs(b) ? a : b;
    case 1: return 2 * a * b / (a + b);
    default: return copysign(fmin(2 * fmin(fabs(a), fabs(b)), fabs(a + b) / 2), a);
    }
}

void limited_flux(const double *u, double *flux, int n, int kind) {
    for (int i = 1; i < n - 1; i++) {
        double left = u[i] + limiter(kind, u[i] - u[i - 1], u[i + 1] - u[i]) / 2;
        flux[i] = left * left / 2;
    }
}

typedef struct { double rho, u, p; } State;
typedef struct { double mass, momentum, energy; } Flux;

static Flux conserved(State s) { return (Flux){s.rho, s.rho * s.u, s.p / 0.4 + s.rho * s.u * s.u / 2}; }
static Flux euler(State s) {
    Flux q = conserved(s);
    return (Flux){q.momentum, q.momentum * s.u + s.p, (q.energy + s.p) * s.u};
}

void hll(const State *left, const State *right, Flux *out) {
    double a = left->u - sqrt(1.4 * left->p / left->rho), b = right->u + sqrt(1.4 * right->p / right->rho);
    Flux f[2] = {euler(*left), euler(*right)}, q[2] = {conserved(*left), conserved(*right)};
    if (a >= 0) { *out = f[0]; goto done; }
    if (b <= 0) { *out = f[1]; goto done; }
    for (int k = 0; k < 3; k++) {
        const double *fl = &f[0].mass, *fr = &f[1].mass, *ql = &q[0].mass, *qr = &q[1].mass;
        (&out->mass)[k] = (b * fl[k] - a * fr[k] + a * b * (qr[k] - ql[k])) / (b - a);
    }
done:
    return;
}

/* The stiffness of a bilinear quadrilateral for Laplace's equation. */
int quad_stiffness(const double x[4][2], double k[4][4]) {
    static const double corner[4][2] = {{-1, -1}, {1, -1}, {1, 1}, {-1, 1}};
    for (int g = 0; g < 4; g++) {
        double d[4][2], j[2][2] = {{0}}, b[4][2];
        for (int a = 0; a < 4; a++)
            for (int i = 0; i < 2; i++) {
                d[a][i] = corner[a][i] * (1 + corner[a][1 - i] * corner[g][1 - i] / sqrt(3)) / 4;
                for (int m = 0; m < 2; m++) j[i][m] += d[a][i] * x[a][m];
            }
        double det = j[0][0] * j[1][1] - j[0][1] * j[1][0];
        if (det <= 0) return 2;
        for (int a = 0; a < 4; a++) {
            b[a][0] = (j[1][1] * d[a][0] - j[0][1] * d[a][1]) / det;
            b[a][1] = (j[0][0] * d[a][1] - j[1][0] * d[a][0]) / det;
        }
        for (int a = 0; a < 4; a++)
            for (int c = 0; c < 4; c++) k[a][c] += (b[a][0] * b[c][0] + b[a][1] * b[c][1]) * det;
    }
    return 0;
}

int thomas(const double *a, const double *b, const double *c, const double *d, double *x, int n) {
    double *w = malloc(n * sizeof *w), pivot = b[0];
    if (!w) return 3;
    x[0] = d[0] / pivot;
    for (int i = 1; i < n; i++) {
        w[i] = c[i - 1] / pivot;
        pivot = b[i] - a[i] * w[i];
        if (pivot == 0) { free(w); return 1; }
        x[i] = (d[i] - a[i] * x[i - 1]) / pivot;
    }
    for (size_t i = n - 1; i-- > 0;) x[i] -= w[i + 1] * x[i + 1];
    free(w);
    return 0;
}

/* J0 by Miller's recurrence, which starts at an order that depends on the argument. */
double bessel_j0(double x) {
    double above = 0, here = 1e-30, sum = 0;
    for (int k = 2 * ((int)x + 12); k > 0; k--) {
        double below = 2 * k / x * here - above;
        above = here, here = below;
        if (k % 2 == 1) sum += 2 * here;
    }
    return here / (sum - here);
}

double kepler(double mean, double e) {
    double anomaly = mean, step;
    int count = 0;
    do {
        step = (anomaly - e * sin(anomaly) - mean) / (1 - e * cos(anomaly));
        anomaly -= step;
    } while (fabs(step) > 1e-14 && ++count < 50);
    return anomaly;
}

double lennard_jones(const double (*x)[3], int n) {
    double energy = 0;
    for (int i = 0; i < n; i++)
        for (int j = 0; j < i; j++) {
            double r2 = 0;
            for (int k = 0; k < 3; k++) r2 += (x[i][k] - x[j][k]) * (x[i][k] - x[j][k]);
            if (r2 > 30) continue;
            double s = 1 / (r2 * r2 * r2);
            energy += 4 * s * (s - 1);
        }
    return energy;
}

/* Explicit steps of nonlinear diffusion, between two buffers that change places. */
void diffuse(const double *start, double *end, int n) {
    double first[n], second[n], *u = first, *v = second;
    memcpy(u, start, sizeof first);
    for (int step = 0; step < 7; step++) {
        v[0] = u[0], v[n - 1] = u[n - 1];
        for (int i = 1; i < n - 1; i++) v[i] = u[i] + 0.1 * u[i] * (u[i - 1] - 2 * u[i] + u[i + 1]);
        double *spare = u;
        u = v, v = spare;
    }
    memcpy(end, u, sizeof first);
}

double interpolate(const double *xs, const double *ys, double x, int n) {
    int low = 0, high = n - 1;
    while (high - low > 1) {
        int middle = (low + high) >> 1;
        if (xs[middle] > x) high = middle; else low = middle;
    }
    double w = (x - xs[low]) / (xs[high] - xs[low]);
    return ys[low] + w * w * (3 - 2 * w) * (ys[high] - ys[low]);
}

void sparse_product(const int *starts, const int *columns, const double *a, const double *x, double *y, int n) {
    for (int i = 0; i < n; i++)
        for (int k = starts[i]; k < starts[i + 1]; k++) y[i] += a[k] * x[columns[k]];
}

int cholesky(const double *a, double *l, int n) {
    for (int i = 0; i < n; i++)
        for (int j = 0; j <= i; j++) {
            double s = a[i * n + j];
            for (int k = 0; k < j; k++) s -= l[i * n + k] * l[j * n + k];
            l[i * n + j] = i == j ? sqrt(s) : s / l[j * n + j];
        }
    return 0;
}

void heat_stencil(const double *u, double *v, int m, int n) {
    for (int i = 1; i < m - 1; i++)
        for (int j = 1; j < n - 1; j++) {
            const double *c = u + i * n + j;
            v[i * n + j] = *c + 0.1 * *c * (c[-1] + c[1] + c[-n] + c[n] - 4 * *c);
        }
}
