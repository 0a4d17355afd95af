fixed_window = {
  decode = function(encoded)
    local used_count = unpack('<i8', encoded.source, encoded.from)
    return { end_us = encoded.expires_at_us, used_count = used_count }
  end,

  encode = function(_, state)
    return state.end_us, pack('<i8', state.used_count)
  end,

  drop_expired = function(_, state, now_us)
    return now_us < state.end_us and state or nil
  end,

  force_consume = function(rate, state, now_us, cost)
    if not state then
      local start_us = now_us - (rate.is_aligned and now_us % rate.period_us or 0)
      return { end_us = start_us + rate.period_us, used_count = cost }
    end
    state.used_count = state.used_count + cost
    return state
  end,

  compute_delay = function(rate, state, now_us, cost, queued_cost)
    local used_count = state and state.used_count or 0
    if used_count + queued_cost + cost <= rate.max_cost then return 0 end
    if cost > rate.max_cost then return INFINITY end
    local end_us = (state or fixed_window.force_consume(rate, nil, now_us, 0)).end_us
    local excess_cost = max(queued_cost + cost - max(rate.limit - used_count, 0), 1)
    return end_us - now_us + floor((excess_cost - 1) / rate.limit) * rate.period_us
  end,

  -- Returns `remaining` and `reset_after` of the decision.
  describe = function(rate, state, now_us)
    if not state or state.used_count == 0 then return rate.limit, 0 end
    return max(rate.limit - state.used_count, 0), state.end_us - now_us
  end,

  refund = function(rate, state, _, reservation, amount)
    if state.end_us - rate.period_us <= reservation.timestamp_us and reservation.timestamp_us < state.end_us then
      state.used_count = max(state.used_count - amount, 0)
    end
    return state
  end,

  measure_usage = function(_, state)
    return state.used_count, state.end_us
  end,
}
