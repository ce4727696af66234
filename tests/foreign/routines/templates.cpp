// Routines in C++, for the tests of derivatives="source".
#include <algorithm>
#include <array>
#include <cmath>
#include <complex>
#include <numeric>
#include <stdexcept>
#include <vector>

template <class T, int n> struct Matrix {
    std::array<std::array<T, n>, n> rows{};
    T &operator()(int i, int j) { return rows.at(i)[j]; }
    Matrix gram() {
        Matrix c;
        for (int i = 0; i < n; i++)
            for (int j = 0; j < n; j++)
                for (auto &row : rows) c(i, j) += row[i] * row[j];
        return c;
    }
};

static const double third = std::pow(3.0, -1);

extern "C" double neo_hookean(const double *deformation, double mu) {
    Matrix<double, 3> f;
    for (int i = 0; i < 3; i++) std::copy_n(deformation + 3 * i, 3, f.rows[i].begin());
    auto minor = [&](int j) { return f(1, (j + 1) % 3) * f(2, (j + 2) % 3) - f(1, (j + 2) % 3) * f(2, (j + 1) % 3); };
    double volume = f(0, 0) * minor(0) + f(0, 1) * minor(1) + f(0, 2) * minor(2);
    if (volume <= 0) throw std::domain_error("inverted");
    auto c = f.gram();
    return std::max(mu, 0.1) * (std::pow(volume, -2 * third) * (c(0, 0) + c(1, 1) + c(2, 2)) - 3);
}

extern "C" void softmax(const double *x, double *y, int n) {
    std::vector<double> terms(x, x + n);
    const double top = *std::max_element(terms.begin(), terms.end());
    for (double &term : terms) term = std::exp(term - top);
    double total = std::accumulate(terms.begin(), terms.end(), 0.0);
    std::transform(terms.begin(), terms.end(), y, [=](double term) { return term / total; });
}

extern "C" double reflectance(double index, double loss, double angle) {
    std::complex<double> n(index, loss), inside = std::sqrt(n * n - std::pow(std::sin(angle), 2));
    return std::norm((std::cos(angle) - inside) / (std::cos(angle) + inside));
}
