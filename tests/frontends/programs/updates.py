"""Updates and views."""

import numpy as np
from frontends.programs.listing import program


@program
def assignments(x):
    y = np.zeros(12)
    y[0], y[-1] = x[1], 2
    y[2:8:2] = x[:3]
    y[[1, 3]] += x[4:6]
    y[x < 0] -= x[x < 0] ** 2
    y[y > 2] = 2
    y *= 3
    counts = np.zeros(3, int)
    counts[0] = x[0] * 10
    return y, counts


@program
def aliases_across_calls(x):
    def scale(row, factor):
        row *= factor

    a = x.reshape(3, 4).copy()
    b, column = a, a[:, 1]
    scale(a[1], 2)
    scale(column, x[0])
    b.T[3, 0] = 7
    a.ravel()[::5] += 1
    a[::-1][0][1:][2] = -1
    a.flat[6] = 0.5
    return a, column


@program
def copies_that_look_like_views(x):
    a = x.reshape(3, 4).copy()
    flat, picked, inner = a.T.ravel(), a[[0, 2]], a[:2, :2].reshape(-1)
    flat[0] = picked[0, 1] = inner[3] = 9
    element = a[1, 1]
    a[1, 1] = 5
    return a, flat, picked, inner, element


@program
def functions_that_give_views(x):
    a = np.array(x)
    np.flip(a)[0] = 1
    left, right = np.split(a, 2)
    right += left
    np.asarray(a)[1] = 2
    np.atleast_2d(a)[0, 2] = 3
    np.moveaxis(a.reshape(2, 3, 2), 0, 2)[1] *= 2
    z = a + 0j
    z.imag[::2] = x[:6]
    return a, z


@program
def functions_that_write(x):
    a, m = x.copy(), np.ones((3, 3))
    np.multiply(a, a, a)
    np.add(a, 1, out=a, where=x > 0)
    np.clip(a, 0.5, 3, out=a)
    np.add.at(a, [0, 0, 5], x[:3])
    np.fill_diagonal(m, x[0])
    np.copyto(m[0], x[:3], where=x[:3] > 0)
    np.put(m, [4], x[7])
    m[2].fill(x[2])
    a[:6].sort()
    return a, m


@program
def masks(x):
    y, positive, other = x.copy(), x > 0, x < 0.3
    y[positive] += x[0] * np.log(x[positive]) * y[x > 0]
    y[np.roll(positive, 1)] = np.sqrt(x[positive])
    return y, np.sqrt(x[0] ** 2 * x[positive]).mean(), np.std(y[other] / 2), np.sum(x[other] > -1)


@program
def overlapping_update(x):
    a = x.copy()
    a[1:] += a[:-1]
    a[:] = a[::-1]
    a.shape = 4, 3
    return a


@program
def rows_in_a_loop(x):
    a = np.outer(x, x)
    for i, row in enumerate(a):
        row[i] = 0
        for j in range(1, 11):
            a[i][1:][j] += row[j]
    return a


@program
def triangles(x):
    a, y = np.outer(x, x) + 20 * np.eye(12), np.empty(12)
    for i in range(12):
        y[i] = (x[i] - a[i, :i] @ y[:i]) / a[i, i]
    for i in reversed(range(12)):
        a[i, i + 1 :] *= y[i]
    return a, y


@program
def columns_from_rows(x):
    a = np.outer(x, x + 1)
    for i in range(11):
        a[i + 1 :, i] = a[i, i + 1 :]
        a[i:, i] = a[i, i:]
    return a


@program
def blocks_with_a_short_last_one(x):
    long, y = np.tile(x, 3), np.zeros(36)
    for start in range(0, 36, 5):
        y[start : start + 5] = long[start : start + 5] - long[start : start + 5].mean()
    return y


@program
def swapped_buffers(x):
    old, now, new = x.copy(), x.copy(), np.zeros(12)
    for _ in range(7):
        new[1:-1] = 2 * now[1:-1] - old[1:-1] + 0.1 * np.diff(now, 2)
        old, now, new = now, new, old
    return now, old


@program
def names_that_come_to_share_an_array(x):
    u, new = x.copy(), np.zeros(12)
    for _ in range(6):
        new[1:] = u[:-1] + 1
        new[0] = u[1]
        u = new
    return u


@program
def rebinding_and_writing(x):
    u = x
    for _ in range(6):
        u = u + 0.1 * np.roll(u, 1)
        u[0] = 0
    u[1] = 1
    return u
