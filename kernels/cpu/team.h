// How a team's threads wait for each other.
//
// OpenMP's own barrier spins for milliseconds. On a busy machine the thread that it waits for is not running,
// so each of a pass's hundreds of barriers would cost a time slice. This one soon sleeps, which frees its core
// for that thread. Yielding instead would hand a whole slice to any process that does not yield back.
#pragma once
#include <omp.h>
#include <pthread.h>
#include <stdatomic.h>

#define SPIN_SECONDS 25e-6  // 100 was no faster on idle cores, and slower on shared ones

typedef struct {
  atomic_int arrived, round, sleepers;
  pthread_mutex_t lock;
  pthread_cond_t passed;
} Team;

#define NEW_TEAM {0, 0, 0, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}

static void team_wait(Team *team) {
  const int round = team->round;
  if (++team->arrived == omp_get_num_threads()) {
    team->arrived = 0;
    team->round = round + 1;
    if (team->sleepers) {
      pthread_mutex_lock(&team->lock);
      pthread_cond_broadcast(&team->passed);
      pthread_mutex_unlock(&team->lock);
    }
    return;
  }
  for (double since = omp_get_wtime(); omp_get_wtime() - since < SPIN_SECONDS;)
    if (team->round != round) return;
  pthread_mutex_lock(&team->lock);
  for (team->sleepers++; team->round == round;) pthread_cond_wait(&team->passed, &team->lock);
  team->sleepers--;
  pthread_mutex_unlock(&team->lock);
}
