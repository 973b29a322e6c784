// A mixture of experts. Tokens are grouped by expert, so that each chosen one is read once, and no
// other at all. A token's results are added in the order of its choices, whatever the threads.
#pragma once

#include "gemm/linear.h"
#include "ops/norm.h"

namespace bitlean::BITLEAN_ISA {

class Experts {
 public:
  // For up to `capacity` tokens.
  Experts(const BitleanRuntime& runtime, const BitleanSublayer& sublayer, Normalizer normalizer,
          int64_t capacity, Arena& arena)
      : runtime_(runtime),
        alone_{runtime.parallel_for, 1, runtime.isa},
        sublayer_(sublayer),
        spec_(sublayer.experts),
        normalizer_(normalizer),
        width_(spec_.downs->weight.rows),
        inner_(spec_.ups->weight.rows),
        task_rows_(least(capacity, GroupCodes::kMostRows)) {
    const int64_t pairs = capacity * spec_.chosen;
    choices_ = arena.take<Choice>(pairs);
    tokens_ = arena.take<int32_t>(pairs);
    ends_ = arena.take<int32_t>(spec_.count);
    tasks_ = arena.take<Task>(spec_.count + pairs / task_rows_);
    results_ = arena.take<float>(pairs * width_);
    Arena of_one, of_all;
    Room(*this, alone_, of_one), Room(*this, runtime, of_all);
    room_bytes_ = of_one.bytes_needed();
    rooms_ = arena.take<char>(greatest(runtime.threads * room_bytes_, of_all.bytes_needed()));
  }

  // What the routers give for a token.
  static int64_t logit_width(const BitleanExperts& spec) {
    return spec.count + spec.routers[1].weight.rows;
  }

  // `branch` has the output of any shared MLP, and gets the sublayer's. It uses up the logits.
  // Returns false if the threads fail.
  bool run(const float* hidden, int64_t rows, float* logits, float* branch) const {
    const int64_t stride = logit_width(spec_);
    bool ok = for_each_tile(runtime_, rows, [&](int64_t top, int64_t count, int64_t) {
      for (int64_t row = top; row < top + count; ++row)
        choose(logits + row * stride, choices_ + row * spec_.chosen);
    });
    const int64_t tasks = group_by_expert(rows);
    // With enough tasks each thread takes its own, and none waits for another.
    if (tasks >= 4 * runtime_.threads || tasks % runtime_.threads == 0) {
      ok = ok && for_each_index(runtime_, tasks, [&](int64_t index, int64_t worker) {
             run_expert(alone_, tasks_[index], hidden, rooms_ + worker * room_bytes_);
           });
    } else {
      for (int64_t i = 0; i < tasks; ++i)
        ok = ok && run_expert(runtime_, tasks_[i], hidden, rooms_);
    }
    return ok && for_each_tile(runtime_, rows, [&](int64_t top, int64_t count, int64_t) {
             for (int64_t row = top; row < top + count; ++row)
               combine(choices_ + row * spec_.chosen, logits + row * stride, branch + row * width_);
           });
  }

 private:
  struct Choice {
    int32_t expert, result;  // the row of `results_`
    float weight;
  };
  // Some of an expert's tokens, which follow each other in `tokens_`.
  struct Task {
    int32_t expert, first, rows;
  };
  struct Room {
    float *tiles, *gates, *ups;
    char* gemm;

    Room(const Experts& owner, const BitleanRuntime& team, Arena& arena) {
      tiles = arena.take<float>(team.threads * kTileRows * owner.width_);
      gates = arena.take<float>(round_up(owner.task_rows_ * owner.inner_, kGroup));
      ups = arena.take<float>(owner.spec_.limit ? owner.task_rows_ * owner.inner_ : 0);
      const BitleanLinear* kinds[] = {owner.spec_.gates, owner.spec_.ups, owner.spec_.downs};
      int64_t bytes = 0;
      for (const BitleanLinear* linear : kinds) {
        Arena counter;
        Gemm(team, linear->weight, owner.task_rows_, BITLEAN_FLOAT32, true, counter);
        bytes = greatest(bytes, counter.bytes_needed());
      }
      gemm = arena.take<char>(bytes);
    }
  };

  // The logits become scores. Of equal ones the first wins, and NaNs still give distinct experts.
  void choose(float* scores, Choice* choices) const {
    float top = scores[0], total = 0, of_chosen = 0;
    for (int64_t i = 1; i < spec_.count; ++i) top = scores[i] > top ? scores[i] : top;
    for (int64_t i = 0; i < spec_.count; ++i)
      total += scores[i] = spec_.is_sigmoid ? sigmoid(scores[i]) : __builtin_expf(scores[i] - top);
    for (int64_t k = 0; k < spec_.chosen; ++k) {
      int32_t best = -1;
      float best_rank = 0;
      for (int32_t i = 0; i < spec_.count; ++i) {
        const float rank = scores[i] + (spec_.choice_bias ? spec_.choice_bias[i] : 0);
        if (!(scores[i] < 0) && (best < 0 || rank > best_rank)) best = i, best_rank = rank;
      }
      choices[k] = {best, 0, scores[best]};
      of_chosen += scores[best];
      scores[best] = -1;  // which marks it as taken
    }
    const float of_all = spec_.is_sigmoid ? 1 : total;
    const float divisor = spec_.normalizes ? of_chosen + (spec_.is_sigmoid ? 1e-6f : 0) : of_all;
    for (Choice* choice = choices; choice < choices + spec_.chosen; ++choice)
      choice->weight *=
          float(spec_.scale) / divisor * (spec_.scales ? spec_.scales[choice->expert] : 1);
  }

  // A counting sort. Returns the number of tasks.
  int64_t group_by_expert(int64_t rows) const {
    const int64_t pairs = rows * spec_.chosen;
    memset(ends_, 0, spec_.count * sizeof *ends_);
    for (int64_t i = 0; i < pairs; ++i) ++ends_[choices_[i].expert];
    int64_t tasks = 0;
    for (int32_t expert = 0, first = 0; expert < spec_.count; ++expert) {
      const int32_t end = first + ends_[expert];
      ends_[expert] = first;
      for (; first < end; first += tasks_[tasks++].rows)
        tasks_[tasks] = {expert, first, int32_t(least(task_rows_, end - first))};
    }
    for (int64_t i = 0; i < pairs; ++i)
      tokens_[choices_[i].result = ends_[choices_[i].expert]++] = int32_t(i / spec_.chosen);
    return tasks;
  }

  bool run_expert(const BitleanRuntime& team, const Task& task, const float* hidden,
                  char* memory) const {
    Arena arena(memory);
    const Room room(*this, team, arena);
    const BitleanLinear &gate = spec_.gates[task.expert], &up = spec_.ups[task.expert],
                        &down = spec_.downs[task.expert];
    const BitleanNorm& norm = spec_.input.gain ? spec_.input : sublayer_.norms.input;
    bool ok = true;
    auto gemm_for = [&](const BitleanLinear& linear) {
      Arena of_gemm(room.gemm);
      return Gemm(team, linear.weight, task_rows_, BITLEAN_FLOAT32, true, of_gemm);
    };
    auto gather = [&](const Gemm& gemm) {
      ok &= for_each_tile(team, task.rows, [&](int64_t top, int64_t rows, int64_t worker) {
        float* tile = room.tiles + worker * kTileRows * width_;
        for (int64_t i = 0; i < rows; ++i) {
          normalizer_.apply(norm, hidden + tokens_[task.first + top + i] * width_, 1, width_,
                            tile + i * width_);
        }
        gemm.put_rows(top, rows, tile, worker);
      });
    };
    const bool is_clamped = spec_.limit;
    Gemm gemm = gemm_for(gate);
    gather(gemm);
    ok &= gemm.run(task.rows, gate.weight,
                   {BITLEAN_FLOAT32, gate.bias, room.gates,
                    is_clamped ? int64_t(BITLEAN_IDENTITY) : sublayer_.activation});
    if (!Gemm::take_the_same_input(gate.weight, up.weight)) gather(gemm = gemm_for(up));
    ok &= gemm.run(task.rows, up.weight,
                   {BITLEAN_FLOAT32, up.bias, is_clamped ? room.ups : room.gates, BITLEAN_IDENTITY,
                    is_clamped ? Combine::kReplace : Combine::kMultiply});
    if (is_clamped) activate_clamped(room.gates, room.ups, task.rows * inner_);
    gemm = gemm_for(down);
    return ok && gemm.put_all(task.rows, room.gates) &&
           gemm.run(task.rows, down.weight,
                    {BITLEAN_FLOAT32, down.bias, results_ + task.first * width_});
  }

  void activate_clamped(float* __restrict gates, const float* ups, int64_t count) const {
    const float limit = float(spec_.limit);
    const int64_t padded = round_up(count, kGroup);
    for (int64_t i = count; i < padded; ++i) gates[i] = 0;
    for (int64_t i = 0; i < count; ++i) gates[i] = gates[i] > limit ? limit : gates[i];
    for (int64_t i = 0; i < padded; i += kBundle) Gate{float(spec_.sharpness), 0}.apply(gates + i);
    for (int64_t i = 0; i < count; ++i)
      gates[i] *= (ups[i] > limit ? limit : ups[i] < -limit ? -limit : ups[i]) + 1;
  }

  void combine(const Choice* choices, const float* logits, float* __restrict branch) const {
    float* __restrict sums = results_ + choices->result * width_;
    for (int64_t i = 0; i < width_; ++i) sums[i] *= choices->weight;
    for (const Choice* choice = choices + 1; choice < choices + spec_.chosen; ++choice) {
      const float *result = results_ + choice->result * width_, weight = choice->weight;
      for (int64_t i = 0; i < width_; ++i) sums[i] += weight * result[i];
    }
    if (spec_.output.gain) normalizer_.apply(spec_.output, sums, 1, width_, sums);
    if (!sublayer_.last.weight.rows) {
      memcpy(branch, sums, width_ * sizeof(float));
      return;
    }
    if (spec_.shared_output.gain) normalizer_.apply(spec_.shared_output, branch, 1, width_, branch);
    const float share = spec_.routers[1].weight.rows ? sigmoid(logits[spec_.count]) : 1;
    for (int64_t i = 0; i < width_; ++i) branch[i] = branch[i] * share + sums[i];
  }

  const BitleanRuntime &runtime_, alone_;
  const BitleanSublayer& sublayer_;
  const BitleanExperts& spec_;
  const Normalizer normalizer_;
  const int64_t width_, inner_, task_rows_;
  Choice* choices_;
  int32_t *tokens_, *ends_;
  Task* tasks_;
  float* results_;
  char* rooms_;
  int64_t room_bytes_;
};

}  // namespace bitlean::BITLEAN_ISA
