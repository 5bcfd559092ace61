/* mpi_cg SIDE SOLVES: solves Poisson's equation on a square grid by conjugate gradients, so many
 * times over. Each rank has a band of rows; an iteration swaps two halos and makes two allreduces.
 * Rank 0 prints the iterations of the last solve, and its true residual. */
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int side, rows, above, below;

/* y = A x. Vectors have a halo row at each end, and a column of zeros between their rows. */
static void apply(double *restrict y, double *restrict x) {
    int width = side + 1;
    MPI_Request requests[4];
    MPI_Status statuses[4];
    MPI_Irecv(x - width, side, MPI_DOUBLE, above, 0, MPI_COMM_WORLD, requests);
    MPI_Irecv(x + rows * width, side, MPI_DOUBLE, below, 0, MPI_COMM_WORLD, requests + 1);
    MPI_Isend(x, side, MPI_DOUBLE, above, 0, MPI_COMM_WORLD, requests + 2);
    MPI_Isend(x + (rows - 1) * width, side, MPI_DOUBLE, below, 0, MPI_COMM_WORLD, requests + 3);
    MPI_Waitall(4, requests, statuses);
    for (int row = 0; row < rows; row++)
        for (int i = row * width; i < row * width + side; i++) y[i] = 4 * x[i] - x[i - 1] - x[i + 1] - x[i - width] - x[i + width];
}

static double dot(const double *a, const double *b) {
    double sum = 0;
    for (int i = 0; i < rows * (side + 1); i++) sum += a[i] * b[i];
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    return sum;
}

static double *vector(void) { return (double *)calloc((rows + 2) * (side + 1), sizeof(double)) + side + 1; }

int main(int argc, char **argv) {
    int rank, size, iterations = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc != 3 || (side = atoi(argv[1])) < size) MPI_Abort(MPI_COMM_WORLD, 2);
    int first = rank * side / size;
    rows = (rank + 1) * side / size - first;
    above = rank ? rank - 1 : MPI_PROC_NULL, below = rank + 1 < size ? rank + 1 : MPI_PROC_NULL;
    int n = rows * (side + 1);
    double *b = vector(), *x = vector(), *r = vector(), *p = vector(), *q = vector();
    for (int i = 0; i < n; i++) b[i] = i % (side + 1) < side ? 1 + (first * (side + 1) + i) % 7 : 0;
    for (int solve = 0; solve < atoi(argv[2]); solve++) {
        for (int i = 0; i < n; i++) x[i] = 0, r[i] = p[i] = b[i];
        double norm = dot(r, r), goal = 1e-20 * norm;
        for (iterations = 0; norm > goal; iterations++) {
            apply(q, p);
            double step = norm / dot(p, q), before = norm;
            for (int i = 0; i < n; i++) x[i] += step * p[i], r[i] -= step * q[i];
            double turn = (norm = dot(r, r)) / before;
            for (int i = 0; i < n; i++) p[i] = r[i] + turn * p[i];
        }
    }
    apply(q, x);
    for (int i = 0; i < n; i++) r[i] = b[i] - q[i];
    double residual = sqrt(dot(r, r) / dot(b, b));
    if (rank == 0) printf("%d %.1e\n", iterations, residual);
    MPI_Finalize();
    return !(residual < 1e-9);
}
