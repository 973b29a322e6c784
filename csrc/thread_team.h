// Holds torch's threads through many short steps.
//
// Between two of torch's parallel regions its threads may fall asleep: soon, under
// OMP_WAIT_POLICY=passive or once a second thread has used OpenMP. Waking them takes longer than a
// step of a transformer on one sentence.
#pragma once

#include <functional>

#include "api.h"

namespace bitlean {

// Calls work(team) once, within one parallel region. `team` stands in for `runtime` on the calling
// thread, for ranges from 0 to its threads. Returns the BitleanStatus of `work`, or of the threads.
int32_t with_thread_team(const BitleanRuntime& runtime,
                         const std::function<int32_t(const BitleanRuntime&)>& work);

}  // namespace bitlean
