/* A plain MPI program. Each rank checks a broadcast from every root, a sum over all ranks and a put, and prints one line. */
#include <mpi.h>
#include <stdio.h>

enum { COUNT = 64000 };

static int value(int rank, int index) { return (rank + 1) * 7919 + index * (rank + 3); }

int main(int argc, char **argv) {
  static int own[COUNT], got[COUNT];
  char host[MPI_MAX_PROCESSOR_NAME];
  int rank, size, length, wrong = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  MPI_Get_processor_name(host, &length);

  for (int root = 0; root < size; root++) {
    for (int i = 0; i < COUNT; i++) got[i] = rank == root ? value(root, i) : -1;
    MPI_Bcast(got, COUNT, MPI_INT, root, MPI_COMM_WORLD);
    for (int i = 0; i < COUNT; i++) wrong += got[i] != value(root, i);
  }

  for (int i = 0; i < COUNT; i++) own[i] = value(rank, i);
  MPI_Allreduce(own, got, COUNT, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  for (int i = 0; i < COUNT; i++) {
    int sum = 0;
    for (int other = 0; other < size; other++) sum += value(other, i);
    wrong += got[i] != sum;
  }

  /* One-sided communication takes another component in each major version of Open MPI. */
  int from_left = -1;
  MPI_Win window;
  MPI_Win_create(&from_left, sizeof from_left, sizeof from_left, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
  MPI_Win_fence(0, window);
  MPI_Put(&rank, 1, MPI_INT, (rank + 1) % size, 0, 1, MPI_INT, window);
  MPI_Win_fence(0, window);
  MPI_Win_free(&window);
  wrong += from_left != (rank + size - 1) % size;

  printf("rank %d of %d on %s: %d wrong, last sum %d\n", rank, size, host, wrong, got[COUNT - 1]);
  MPI_Finalize();
  return wrong != 0;
}
