/* Waits for 20 ms in each way that a program may poll, and prints how long that took, in microseconds. */
#define _GNU_SOURCE
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#include <x86intrin.h>

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

int main(void) {
  volatile int *done = mmap(NULL, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  int epoll = epoll_create1(0);
  struct epoll_event event;
  for (int way = 0; way < 7; way++) {
    double start = now();
    *done = 0;
    if (fork() == 0) {
      usleep(20000);
      *done = 1;
      _exit(0);
    }
    while (!*done) {
      if (way == 0) sched_yield();
      if (way == 1) poll(NULL, 0, 0);
      if (way == 2) ppoll(NULL, 0, &(struct timespec){0}, NULL);
      if (way == 3) select(0, NULL, NULL, NULL, &(struct timeval){0});
      if (way == 4) epoll_wait(epoll, &event, 1, 0);
      if (way == 5) waitpid(-1, NULL, WNOHANG);
      if (way == 6) __rdtsc();
    }
    printf("waited %f\n", now() - start);
  }

  unsigned long long before = __rdtsc();
  usleep(1000);
  printf("ticks %llu\n", __rdtsc() - before);

  double start = now();
  for (int call = 0; call < 1000; call++) getppid();
  printf("calls %f\n", now() - start);
}
