// The update rules. Each mirrors, operation for operation, the Python rule of the same name in
// src/bitlean/optim: the same slots and coefficients, in the same order.
#pragma once

#include "optimizer/state_codes.h"

namespace bitlean::BITLEAN_ISA {

constexpr int kNoSlot = -1;

// `Slot` in numerics/state_slots.py: a value is coded as it is, as its square root, or divided by
// the square root of another slot.
template <class CoderType, bool kIsRoot = false, int kDivisorSlot = kNoSlot>
struct Slot {
  using Coder = CoderType;
  static constexpr bool kRoot = kIsRoot;
  static constexpr int kDivisor = kDivisorSlot;
};
template <class Code>
using Root = Slot<LogCode<Code>, true>;
template <class Coder, int kDivisor>
using Ratio = Slot<Coder, false, kDivisor>;
template <class Code>
using Signed = Slot<MinifloatCode<Code>>;

// A rule's `advance` updates the state and returns the direction. If the rule names a
// kDenominator, the caller still has to divide that by the slot's root plus coefficient kEps: it
// needs the root anyway, and runs the root and the division in separate loops.
template <class... Slots>
struct State {
  static constexpr int kSlots = sizeof...(Slots);
  static constexpr int kDenominator = kNoSlot, kEps = 0;
  static constexpr bool kReturnsFirstSlot = false;  // if so, the caller spares a copy
  static constexpr bool kIsNibblePair = false;

  // Calls visit(slot, index) for each slot.
  template <class Visitor>
  static BITLEAN_INLINE void each_slot([[maybe_unused]] Visitor visit) {
    [[maybe_unused]] int index = 0;
    (visit(Slots{}, index++), ...);
  }
};

// `weights` points at beta and 1 - beta.
BITLEAN_INLINE Floats average(Floats old, Floats fresh, const Floats* weights) {
  return old * weights[0] + fresh * weights[1];
}

struct Descent : State<> {
  static BITLEAN_INLINE Floats advance(const Floats*, Floats grad, Floats*) { return grad; }
};

template <bool kNesterov>
struct Momentum : State<Signed<int8_t>> {
  static BITLEAN_INLINE Floats advance(const Floats* c, Floats grad, Floats* state) {
    state[0] = average(state[0], grad, c);
    return kNesterov ? grad + state[0] * c[0] : state[0];
  }
};

struct Lion : State<Signed<int8_t>> {
  static BITLEAN_INLINE Floats advance(const Floats* c, Floats grad, Floats* state) {
    const Floats blend = average(state[0], grad, c), zero = splat(0.0f);
    state[0] = average(state[0], grad, c + 2);
    const Floats unit = from_bits((bits_of(blend) & splat(0x80000000u)) | bits_of(splat(1.0f)));
    return select(blend == zero, zero, unit) + blend * zero;
  }
};

struct Adagrad : State<Root<uint8_t>> {
  static constexpr int kDenominator = 0, kEps = 0;
  static BITLEAN_INLINE Floats advance(const Floats*, Floats grad, Floats* state) {
    state[0] = state[0] + grad * grad;
    return grad;
  }
};

template <bool kCentered, bool kMomentum, class... Slots>
struct RmsProp : State<Root<uint8_t>, Slots...> {
  static constexpr int kDenominator = kCentered || kMomentum ? kNoSlot : 0, kEps = 2;
  static BITLEAN_INLINE Floats advance(const Floats* c, Floats grad, Floats* state) {
    Floats variance = state[0] = average(state[0], grad * grad, c);
    if constexpr (kDenominator != kNoSlot) return grad;
    if constexpr (kCentered) {
      state[1] = average(state[1], grad, c);
      variance = max(splat(0.0f), variance - state[1] * state[1]);
    }
    const Floats scaled = grad / (sqrt(variance) + c[kEps]);
    if constexpr (kMomentum) return state[1 + kCentered] = state[1 + kCentered] * c[3] + scaled;
    return scaled;
  }
};
using GradAverage = Ratio<MinifloatCode<int16_t>, 0>;

template <class First, class Second>
struct AdamOn : State<Ratio<First, 1>, Slot<Second, true>> {
  static constexpr int kDenominator = 1, kEps = 4;
  static constexpr bool kReturnsFirstSlot = true;
  static BITLEAN_INLINE Floats advance(const Floats* c, Floats grad, Floats* state) {
    state[0] = average(state[0], grad, c);
    state[1] = average(state[1], grad * grad, c + 2);
    return state[0];
  }
};

using Adam = AdamOn<LinearCode<8>, LogCode<uint8_t>>;
struct NibbleAdam : AdamOn<NibblePair::High, NibblePair::Low> {
  static constexpr bool kIsNibblePair = true;
};

struct AmsGrad : State<Ratio<LinearCode<8>, 1>, Root<int16_t>, Root<uint8_t>> {
  static constexpr int kDenominator = 2, kEps = Adam::kEps;
  static BITLEAN_INLINE Floats advance(const Floats* c, Floats grad, Floats* state) {
    const Floats numerator = Adam::advance(c, grad, state);
    state[2] = max(state[2], state[1]);
    return numerator;
  }
};

struct AdEMAMix : State<Ratio<LinearCode<8>, 1>, Root<uint8_t>, Signed<int16_t>> {
  static constexpr int kDenominator = 1, kEps = Adam::kEps;
  static BITLEAN_INLINE Floats advance(const Floats* c, Floats grad, Floats* state) {
    state[2] = average(state[2], grad, c + 5);
    return Adam::advance(c, grad, state) + state[2] * c[7];
  }
};

}  // namespace bitlean::BITLEAN_ISA
