/* A library that allocates while the loader's lock is held. It is built twice, with another NAME and FRAME_BYTES. */
#include <pthread.h>

void plugin_allocates(void);

__attribute__((noinline)) void *NAME(void *unused) {
  volatile char frame[FRAME_BYTES];
  frame[0] = 0;
  plugin_allocates();
  return frame[0] ? unused : 0;
}

/* The constructor or destructor allocates, and then waits for threads that do. */
__attribute__((constructor, destructor)) static void under_the_loaders_lock(void) {
  pthread_t threads[2];
  NAME(0);
  for (int index = 0; index < 2; ++index) pthread_create(&threads[index], 0, NAME, 0);
  for (int index = 0; index < 2; ++index) pthread_join(threads[index], 0);
}
