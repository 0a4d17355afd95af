local function get_algorithm(state_type)
  return state_type == WINDOW and fixed_window or state_type == LOG and sliding_log
    or state_type == CALENDAR and calendar_window or state_type == LEASES and lease_set or token_bucket
end

-- Each run of the script creates its functions anew, so these are created only if they may be needed.
local decode_state_id, merge_usage
if token_bucket or string.byte(ARGV[1], 2) > 0 then
  decode_state_id = function(id)
    if id < 0 then return floor(-id / 64), floor(-id / 2) % 32 end
    return floor(id / 8), floor(id / 2) % 4
  end

  local function append_newer_entries(rate, state, source_period_us, source, now_us, cutoff_us)
    local newest_us = (state and state.last_expiry_us or now_us) - rate.period_us
    local last_cost = state and state.last_cost or INFINITY
    if not source or min(source.last_expiry_us - source_period_us, cutoff_us) < newest_us then return state end
    local entries = sliding_log.pack_entries(source)
    for index = 1, #entries, 16 do
      local expiry_us, cost = unpack('<i8i8', entries, index)
      local timestamp_us = expiry_us - source_period_us
      if timestamp_us == newest_us then cost = cost - last_cost end
      if newest_us <= timestamp_us and timestamp_us <= cutoff_us and cost > 0 then
        state = sliding_log.force_consume(rate, state, now_us, cost, timestamp_us - now_us - rate.margin_us)
      end
    end
    return state
  end

  merge_usage = function(rate, state, source_id, source, now_us, retired_at_us)
    local algorithm, period_us, state_type = rate.algorithm, decode_state_id(source_id)
    state = state and algorithm.drop_expired(rate, state, now_us)
    if rate.limit == 0 then return state end
    local as_of_us = retired_at_us or now_us
    local cutoff_us = retired_at_us and retired_at_us + 2e6 + rate.margin_us or INFINITY
    local timestamp_us, permit_count = as_of_us, 0
    if state_type == WINDOW then
      local start_us = source.end_us - period_us
      if start_us <= as_of_us then permit_count = source.used_count end
      if not rate.is_aligned then timestamp_us = start_us end
    elseif state_type == CALENDAR then
      if source.first_charge_us <= as_of_us then permit_count = source.used_count end
      if not rate.is_aligned then
        timestamp_us = min(source.last_charge_us, as_of_us)
        if source.last_charge_us - source.first_charge_us >= rate.period_us then
          permit_count = min(permit_count, rate.limit)
        elseif rate.state_type == WINDOW then
          timestamp_us = source.first_charge_us
        end
      end
    elseif state_type == BUCKET then
      timestamp_us, permit_count = source.updated_at_us, source.permits + (source.remainder > 0 and 1 or 0)
    elseif rate.state_type == LOG then
      source = sliding_log.drop_expired(nil, source, as_of_us)
      return append_newer_entries(rate, state, period_us, source, now_us, cutoff_us)
    elseif sliding_log.drop_expired(nil, source, as_of_us + max(period_us - rate.period_us, 0)) then
      timestamp_us, permit_count = source.last_expiry_us - period_us, source.used_count
    end
    if permit_count <= 0 or timestamp_us > cutoff_us then return state end
    local is_calendar = rate.state_type == CALENDAR
    local imported = algorithm.force_consume(rate, nil, is_calendar and as_of_us or timestamp_us, permit_count, -rate.margin_us)
    if is_calendar then imported.first_charge_us = timestamp_us - period_us end
    imported = algorithm.drop_expired(rate, imported, now_us)
    if not (state and imported) then return state or imported end
    local imported_usage, imported_tiebreak = algorithm.measure_usage(rate, imported, now_us)
    local usage, tiebreak = algorithm.measure_usage(rate, state, now_us)
    return (imported_usage > usage or imported_usage == usage and imported_tiebreak > tiebreak) and imported or state
  end
end
