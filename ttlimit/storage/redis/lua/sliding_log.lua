-- Creating a long string takes microseconds, so a state's older entries stay in the string that
-- they were read from: `source`, from index `first` up to `last`. Newer ones are in `appended`.
sliding_log = {
  decode = function(encoded)
    local source, from, to = encoded.source, encoded.from, encoded.to
    local used_count, merge_mask = unpack('<i8i8', source, from)
    return {
      last_expiry_us = encoded.expires_at_us, last_cost = unpack('<i8', source, to - 8),
      used_count = used_count, merge_mask = merge_mask,
      source = source, first = from + 16, last = to - 16, appended = '',
    }
  end,

  encode = function(_, state)
    local older = sub(state.source, state.first, state.last - 1)
    local newer = state.appended .. pack('<i8i8', state.last_expiry_us, state.last_cost)
    return state.last_expiry_us, pack('<i8i8', state.used_count, state.merge_mask), older, newer
  end,

  get_entry = function(state, offset)
    local appended_offset = state.first + offset - state.last
    if appended_offset < 0 then return unpack('<i8i8', state.source, state.first + offset) end
    if appended_offset < #state.appended then return unpack('<i8i8', state.appended, appended_offset + 1) end
    return state.last_expiry_us, state.last_cost
  end,

  pack_entries = function(state)
    local _, _, older, newer = sliding_log.encode(nil, state)
    return older .. newer
  end,

  set_entries = function(state, entries)
    state.last_expiry_us, state.last_cost = unpack('<i8i8', entries, #entries - 15)
    state.source, state.first, state.last, state.appended = entries, 1, #entries - 15, ''
  end,

  -- Returns the cost that has not expired, and the offset of its first entry.
  sum_active_entries = function(state, now_us)
    local used_count, offset = state.used_count, 0
    local expiry_us, cost = sliding_log.get_entry(state, 0)
    while expiry_us <= now_us do
      used_count, offset = used_count - cost, offset + 16
      expiry_us, cost = sliding_log.get_entry(state, offset)
    end
    return used_count, offset
  end,

  drop_expired = function(_, state, now_us)
    if now_us >= state.last_expiry_us then return nil end
    local used_count, offset = sliding_log.sum_active_entries(state, now_us)
    state.used_count, state.first = used_count, state.first + offset
    return state
  end,

  find_entry = function(entries, expiry_us)
    local low, high = 0, #entries / 16
    while low < high do
      local middle = floor((low + high) / 2)
      if unpack('<i8', entries, middle * 16 + 1) < expiry_us then low = middle + 1 else high = middle end
    end
    return low * 16
  end,

  compact_log = function(state, now_us)
    local entries = sliding_log.pack_entries(state)
    local interval_us, merged, latest_us, total_cost, interval_end_us = state.merge_mask + 1, {}, 0, 0, 0
    while interval_us <= floor((state.last_expiry_us - now_us) / 512) do interval_us = interval_us * 2 end
    for index = 1, #entries, 16 do
      local expiry_us, cost = unpack('<i8i8', entries, index)
      if expiry_us > interval_end_us or total_cost == 0 then
        if total_cost > 0 then merged[#merged + 1] = pack('<i8i8', latest_us, total_cost) end
        total_cost, interval_end_us = 0, expiry_us - expiry_us % interval_us + interval_us - 1
      end
      latest_us, total_cost = expiry_us, total_cost + cost
    end
    state.merge_mask = interval_us - 1
    sliding_log.set_entries(state, table.concat(merged) .. pack('<i8i8', latest_us, total_cost))
  end,

  force_consume = function(rate, state, now_us, cost, delay_us)
    local expiry_us = now_us + rate.period_us + rate.margin_us + delay_us
    if not state then
      return {
        last_expiry_us = expiry_us, last_cost = cost, used_count = cost, merge_mask = 0,
        source = '', first = 1, last = 1, appended = '',
      }
    end
    local last_expiry_us, merge_mask = state.last_expiry_us, state.merge_mask
    if expiry_us > last_expiry_us - last_expiry_us % (merge_mask + 1) + merge_mask then
      state.appended = state.appended .. pack('<i8i8', last_expiry_us, state.last_cost)
      state.last_expiry_us, state.last_cost = expiry_us, cost
    elseif expiry_us >= last_expiry_us then
      state.last_expiry_us, state.last_cost = expiry_us, state.last_cost + cost
    else
      local entries = sliding_log.pack_entries(state)
      local offset = sliding_log.find_entry(entries, expiry_us)
      local existing_expiry_us, existing_cost = unpack('<i8i8', entries, offset + 1)
      local is_merged = existing_expiry_us == expiry_us
      local entry = pack('<i8i8', expiry_us, is_merged and existing_cost + cost or cost)
      local later_entries = sub(entries, offset + (is_merged and 17 or 1))
      sliding_log.set_entries(state, sub(entries, 1, offset) .. entry .. later_entries)
    end
    state.used_count = state.used_count + cost
    local max_entries = (merge_mask > 0 or rate.limit <= 1024) and 1024 or 128
    if state.last - state.first + #state.appended >= 16 * max_entries then
      sliding_log.compact_log(state, now_us)
    end
    return state
  end,

  compute_delay = function(rate, state, now_us, cost, queued_cost)
    local used_count = state and state.used_count or 0
    if used_count + queued_cost + cost <= rate.max_cost then return 0 end
    if cost > rate.max_cost then return INFINITY end
    local full_period_count = queued_cost > 0 and floor((queued_cost + cost - 1) / rate.limit) or 0
    local excess_cost = used_count + queued_cost + cost - (full_period_count + 1) * rate.limit
    local expiry_us, offset, freed_cost = now_us, 0, 0
    while excess_cost > 0 do
      expiry_us, freed_cost = sliding_log.get_entry(state, offset)
      excess_cost, offset = expiry_us < state.last_expiry_us and excess_cost - freed_cost or 0, offset + 16
    end
    return expiry_us - now_us + full_period_count * (rate.period_us + rate.margin_us)
  end,

  describe = function(rate, state, now_us)
    if not state or now_us >= state.last_expiry_us then return rate.limit, 0 end
    return max(rate.limit - sliding_log.sum_active_entries(state, now_us), 0), state.last_expiry_us - now_us
  end,

  refund = function(rate, state, now_us, reservation, amount)
    local charged_expiry_us = reservation.timestamp_us + rate.period_us + rate.margin_us
    if charged_expiry_us <= now_us or charged_expiry_us > state.last_expiry_us then return state end
    local entries = sliding_log.pack_entries(state)
    local offset = sliding_log.find_entry(entries, charged_expiry_us)
    local expiry_us, cost = unpack('<i8i8', entries, offset + 1)
    local interval_end_us = charged_expiry_us - charged_expiry_us % (state.merge_mask + 1) + state.merge_mask
    if expiry_us > interval_end_us then return state end
    amount = min(amount, cost)
    local replacement = amount < cost and pack('<i8i8', expiry_us, cost - amount) or ''
    entries = sub(entries, 1, offset) .. replacement .. sub(entries, offset + 17)
    if entries == '' then return nil end
    state.used_count = state.used_count - amount
    sliding_log.set_entries(state, entries)
    return state
  end,

  measure_usage = function(_, state)
    return state.used_count, state.last_expiry_us
  end,
}
