-- Lua has no time zone data, so the client sends `rate.boundaries`: those of the previous, current
-- and next window by its own clock. `rate.wall_offset_us` is the record's clock offset.
local function find_window(rate, now_us)
  local now_wall_us, boundaries, index = now_us - rate.wall_offset_us, rate.boundaries, 1
  while index < 4 and now_wall_us >= boundaries[index] do index = index + 1 end
  return now_wall_us, boundaries[index - 1] or -INFINITY, boundaries[index]
end

-- The result is a copy if the window's end differs, since that is never saved.
local function drop_expired(rate, state, now_us)
  local now_wall_us, start_wall_us, end_wall_us = find_window(rate, now_us)
  if state.last_charge_wall_us >= start_wall_us and state.end_wall_us < end_wall_us then
    return {
      end_wall_us = end_wall_us, used_count = state.used_count, last_charge_wall_us = state.last_charge_wall_us,
      first_charge_us = state.first_charge_us, last_charge_us = state.last_charge_us,
    }
  end
  return now_wall_us < state.end_wall_us and state or nil
end

local function convert_to_window(rate, state, now_us)
  state = state and drop_expired(rate, state, now_us) or calendar_window.force_consume(rate, nil, now_us, 0)
  return { end_us = state.end_wall_us + rate.wall_offset_us, used_count = state.used_count }
end

calendar_window = {
  decode = function(encoded)
    local end_wall_us, used_count, last_charge_wall_us, first_charge_us, last_charge_us =
      unpack('<i8i8i8i8i8', encoded.source, encoded.from)
    return {
      end_wall_us = end_wall_us, used_count = used_count, last_charge_wall_us = last_charge_wall_us,
      first_charge_us = first_charge_us, last_charge_us = last_charge_us,
    }
  end,

  encode = function(rate, state)
    return state.end_wall_us + rate.wall_offset_us + rate.period_us + US_PER_HOUR,
      pack('<i8i8i8i8i8', state.end_wall_us, state.used_count, state.last_charge_wall_us, state.first_charge_us, state.last_charge_us)
  end,

  drop_expired = drop_expired,

  force_consume = function(rate, state, now_us, cost)
    local now_wall_us, _, end_wall_us = find_window(rate, now_us)
    state = state and drop_expired(rate, state, now_us) and state
      or { end_wall_us = end_wall_us, used_count = 0, last_charge_wall_us = now_wall_us, first_charge_us = now_us }
    if state.end_wall_us == end_wall_us then state.last_charge_wall_us = max(state.last_charge_wall_us, now_wall_us) end
    state.used_count, state.last_charge_us = state.used_count + cost, now_us
    return state
  end,

  compute_delay = function(rate, state, now_us, cost, queued_cost)
    return fixed_window.compute_delay(rate, convert_to_window(rate, state, now_us), now_us, cost, queued_cost)
  end,

  describe = function(rate, state, now_us)
    return fixed_window.describe(rate, convert_to_window(rate, state, now_us), now_us)
  end,

  refund = function(_, state, _, reservation, amount)
    if reservation.timestamp_us >= state.first_charge_us then state.used_count = max(state.used_count - amount, 0) end
    return state
  end,

  measure_usage = function(_, state)
    return state.used_count, state.end_wall_us
  end,
}
