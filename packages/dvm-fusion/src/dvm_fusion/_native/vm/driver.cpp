#include "vm/driver.h"

#include <deque>
#include <optional>

#include "vm/shares.h"
#include "vm/worker.h"

namespace dvm {
namespace {

constexpr double kWorkPerThread = 1 << 17;  // waking a thread for less costs more than it saves

constexpr double kWorkOfStarting = 1 << 12;  // a kernel

thread_local Scratch launch_scratch;

void run_tasks(Launch& launch, int64_t tasks, double work) {
  const Execution& execution = launch.execution;
  const double worthwhile = launch.program.is_serial() ? 1 : execution.always_parallel ? tasks : work / kWorkPerThread;
  const int64_t threads = threads_for(execution, worthwhile);
  share_out(execution, threads, tasks, [&](Shares::Queue& queue) {
    Worker worker(launch);
    for (int64_t task; worker.healthy() && queue.take(task);) worker.run_task(task);
  });
}

void merge_chunks(const Launch& launch, const Section& sweep) {
  const Tiling& tiling = launch.tiling;
  for (int64_t band = 0; band < tiling.bands; ++band) {
    const int64_t points =
        std::min(tiling.band, tiling.sizes[tiling.band_axis] - band % tiling.bands_per_line * tiling.band);
    for (int64_t chunk = 1; chunk < tiling.chunks; ++chunk)
      launch.merge(sweep, launch.partial(band, 0), launch.partial(band, chunk), points);
  }
}

void run_in_stages(Launch& launch) {
  const Tiling& tiling = launch.tiling;
  const auto& sweeps = launch.program.sweeps;
  const int64_t tasks = launch.tasks;
  launch.accumulators =
      launch_scratch.reserve(cache_line + tasks * launch.accumulator_bytes + tiling.bands * launch.kept_bytes);
  if (!launch.accumulators) return launch.fail({Fault::kOutOfMemory});
  launch.kept = launch.accumulators + tasks * launch.accumulator_bytes;
  for (; launch.stage < sweeps.size() && !launch.failed; ++launch.stage) {
    run_tasks(launch, tasks, tiling.work / sweeps.size());
    if (!launch.failed) merge_chunks(launch, sweeps[launch.stage]);
  }
  if (!launch.failed) run_tasks(launch, tiling.bands, 0);
  launch_scratch.trim();
}

}  // namespace

Failure execute(const Program& program, const Tiling& tiling, void* const* tensors, const Scalar* scalars,
                const Execution& execution) {
  Launch launch{program, tiling, tensors, scalars, execution};
  if (launch.staged) {
    run_in_stages(launch);
  } else {
    run_tasks(launch, launch.tasks, tiling.work);
  }
  return finish(launch);
}

double work_of(const std::vector<Ready>& all) {
  double work = 0;
  for (const Ready& ready : all) work += ready.tiling->work + kWorkOfStarting;
  return work;
}

std::vector<Failure> execute(const std::vector<Ready>& all, const Execution& execution) {
  std::deque<Launch> launches;
  std::vector<int64_t> ends;  // of each one's tasks
  int64_t tasks = 0;
  for (const auto& [program, tiling, tensors, scalars, own] : all) {
    Launch& launch = launches.emplace_back(*program, *tiling, tensors.data(), scalars.data(), own);
    if (launch.staged) {
      run_in_stages(launch);
    } else if (program->is_serial()) {
      run_tasks(launch, launch.tasks, 0);
    } else {
      tasks += launch.tasks;
    }
    ends.push_back(tasks);
  }
  const int64_t threads = threads_for(execution, work_of(all) / kWorkPerThread);
  share_out(execution, threads, tasks, [&](Shares::Queue& queue) {
    std::optional<Worker> worker;
    for (int64_t task, first = 0, end = 0; queue.take(task);) {
      if (task < first || task >= end) {
        const size_t which = std::upper_bound(ends.begin(), ends.end(), task) - ends.begin();
        first = which ? ends[which - 1] : 0, end = ends[which];
        worker.emplace(launches[which]);
      }
      if (worker->healthy()) worker->run_task(task - first);
    }
  });
  std::vector<Failure> failures;
  for (Launch& launch : launches) failures.push_back(finish(launch));
  return failures;
}

}  // namespace dvm
