-- A deficit is too large for a double, so it is a pair: `permits * period_us + remainder`.
local MAX_REFILL_TIME_US, MAX_REFUND_COUNT = 100 * 366 * 86400e6, 1e15

-- Returns the quotient and remainder of a * b / m, by long multiplication if a * b is too large.
local function multiply_and_divide(a, b, m)
  local product = a * b
  if product < 2 ^ 52 and product > -2 ^ 52 then return floor(product / m), product % m end
  local sign, quotient, remainder, b_quotient, b_remainder = a < 0 and -1 or 1, 0, 0, floor(b / m), b % m
  a = a * sign
  while a > 0 do
    if a % 2 == 1 then
      quotient, remainder = quotient + b_quotient, remainder + b_remainder
      if remainder >= m then quotient, remainder = quotient + 1, remainder - m end
    end
    a, b_quotient, b_remainder = floor(a / 2), b_quotient * 2, b_remainder * 2
    if b_remainder >= m then b_quotient, b_remainder = b_quotient + 1, b_remainder - m end
  end
  if sign < 0 and remainder > 0 then return -quotient - 1, m - remainder end
  return quotient * sign, remainder
end

local function subtract_pair(rate, permits, remainder, other_permits, other_remainder)
  if remainder >= other_remainder then return permits - other_permits, remainder - other_remainder end
  return permits - other_permits - 1, remainder - other_remainder + rate.period_us
end

local function subtract_refill(rate, permits, remainder, duration_us)
  return subtract_pair(rate, permits, remainder, multiply_and_divide(duration_us, rate.limit, rate.period_us))
end

local function is_positive(permits, remainder)
  return permits > 0 or permits == 0 and remainder > 0
end

local function min_pair(permits, remainder, other_permits, other_remainder)
  if permits < other_permits or permits == other_permits and remainder < other_remainder then
    return permits, remainder
  end
  return other_permits, other_remainder
end

local function compute_deficit(rate, state, now_us)
  if not state then return 0, 0 end
  local permits, remainder = subtract_refill(rate, state.permits, state.remainder, now_us - state.updated_at_us)
  if permits < 0 then return 0, 0 end
  return permits, remainder
end

local function compute_refill_time(rate, permits, remainder)
  if not is_positive(permits, remainder) then return 0 end
  local time_us, time_remainder = multiply_and_divide(permits, rate.period_us, rate.limit)
  return time_us - floor(-(time_remainder + remainder) / rate.limit)
end

local function create_bucket(updated_at_us, permits, remainder, started_at_us, refund_count)
  return {
    updated_at_us = updated_at_us, permits = permits, remainder = remainder,
    started_at_us = started_at_us, refund_count = refund_count,
  }
end

token_bucket = {
  decode = function(encoded)
    return create_bucket(unpack('<i8i8i8i8i8', encoded.source, encoded.from))
  end,

  decode_v1 = function(rate, encoded)
    local updated_at_us, rounding = unpack('<i8i8', encoded.source, encoded.from)
    local permits, remainder = multiply_and_divide(encoded.expires_at_us - updated_at_us, rate.limit, rate.period_us)
    remainder = remainder - (rounding < rate.limit and rounding or 0)
    permits, remainder = permits + floor(remainder / rate.period_us), remainder % rate.period_us
    return create_bucket(updated_at_us, permits, remainder, updated_at_us, 0)
  end,

  encode = function(rate, state)
    local refill_us = min(compute_refill_time(rate, state.permits, state.remainder), MAX_REFILL_TIME_US)
    return state.updated_at_us + refill_us,
      pack('<i8i8i8i8i8', state.updated_at_us, state.permits, state.remainder, state.started_at_us, state.refund_count)
  end,

  drop_expired = function(rate, state, now_us)
    local permits = subtract_refill(rate, state.permits, state.remainder, now_us - MAX_CATCH_UP_US - state.updated_at_us)
    return rate.limit > 0 and permits >= 0 and state or nil
  end,

  force_consume = function(rate, state, now_us, cost, delay_us)
    local timestamp_us = now_us + delay_us
    local elapsed_us = state and timestamp_us - state.updated_at_us
    if state and is_positive(subtract_refill(rate, state.permits, state.remainder, elapsed_us - 1 - rate.catch_up_us)) then
      state.updated_at_us = timestamp_us
      state.permits, state.remainder = subtract_refill(rate, state.permits, state.remainder, elapsed_us)
    else
      state = create_bucket(timestamp_us, 0, 0, timestamp_us, 0)
    end
    state.permits = state.permits + cost
    if rate.limit == 0 or state.permits > rate.max_cost
      and compute_refill_time(rate, state.permits, state.remainder) > MAX_REFILL_TIME_US then
      state.permits, state.remainder = multiply_and_divide(MAX_REFILL_TIME_US, rate.limit, rate.period_us)
    end
    return state
  end,

  compute_delay = function(rate, state, now_us, cost, queued_cost)
    if cost > rate.max_cost then return INFINITY end
    local permits, remainder = compute_deficit(rate, state, now_us)
    local allowed_permits, allowed_remainder = subtract_refill(rate, rate.burst - cost, 0, rate.margin_us)
    permits = permits + queued_cost
    if allowed_permits >= 0 then
      permits, remainder = subtract_pair(rate, permits, remainder, allowed_permits, allowed_remainder)
    end
    return min(compute_refill_time(rate, permits, remainder), MAX_REFILL_TIME_US)
  end,

  describe = function(rate, state, now_us)
    local permits, remainder = compute_deficit(rate, state, now_us)
    local remaining = max(rate.burst - permits - (remainder > 0 and 1 or 0), 0)
    return remaining, min(compute_refill_time(rate, permits, remainder), MAX_REFILL_TIME_US)
  end,

  refund = function(rate, state, now_us, reservation, amount)
    local timestamp_us = reservation.timestamp_us
    if now_us < timestamp_us and timestamp_us < state.updated_at_us then return state end
    local permits, remainder = reservation.cost, 0
    if state.started_at_us <= timestamp_us then
      local outstanding = reservation.permits - (state.refund_count - reservation.refund_count)
      if outstanding >= permits then permits, remainder = outstanding, reservation.remainder end
    end
    local deficit_permits, deficit_remainder = compute_deficit(rate, state, now_us)
    permits, remainder = min_pair(amount, 0, subtract_refill(rate, permits, remainder, now_us - timestamp_us))
    permits, remainder = min_pair(permits, remainder, deficit_permits, deficit_remainder)
    if not is_positive(permits, remainder) then return state end
    state.refund_count = state.refund_count + permits + (remainder > 0 and 1 or 0)
    if state.refund_count > MAX_REFUND_COUNT then state.started_at_us, state.refund_count = now_us + 1, 0 end
    state.updated_at_us = now_us
    state.permits, state.remainder = subtract_pair(rate, deficit_permits, deficit_remainder, permits, remainder)
    return state
  end,

  measure_usage = compute_deficit,
}
