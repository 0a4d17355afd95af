-- script.py encodes the request and decodes the reply.
local PEEK, ACQUIRE, ADJUST, DEQUEUE, PAUSE, RESET, RENEW, READ = 0, 1, 2, 3, 4, 5, 6, 7
local CANCEL, SETTLE, RESCHEDULE = 0, 1, 2
local MAX_CLOCK_SKEW_US, POLL_INTERVAL_US, MAX_QUEUE_ENTRIES, PRIORITY_SPAN_US = 1e5, 1e6, 4096, 4e14
local request = ARGV[1]

local rate_count, retired_count, cursor = unpack('<BB', request)
local rates = {}
for index = 1, rate_count do
  local id, period_us, limit, max_cost, margin_us, burst, catch_up_us, state_type, counts_calls, is_aligned, is_target
  id, period_us, limit, max_cost, margin_us, burst, catch_up_us, state_type, counts_calls, is_aligned, is_target, cursor =
    unpack('<dddddddBBBB', request, cursor)
  rates[index] = {
    id = id, period_us = period_us, limit = limit, max_cost = max_cost, margin_us = margin_us,
    burst = burst, catch_up_us = catch_up_us, state_type = state_type, algorithm = get_algorithm(state_type),
    counts_calls = counts_calls == 1, is_aligned = is_aligned == 1, is_migration_target = is_target == 1,
    state = false, encoded = false,
  }
  if state_type == LEASES then rates[index].lease_timeout_us, cursor = unpack('<d', request, cursor) end
end
for index = 1, calendar_window and rate_count or 0 do
  if rates[index].state_type == CALENDAR then
    rates[index].boundaries, cursor = { unpack('<dddd', request, cursor) }, cursor + 32
  end
end
local retired_cursor = cursor
local has_time, now_us, command, argument
has_time, now_us, command, argument, cursor = unpack('<BdBd', request, cursor + 24 * retired_count)

local data = redis.pcall('GET', KEYS[1])
if type(data) == 'table' and not string.find(data.err, 'WRONGTYPE') then return data end
local format = type(data) == 'string' and string.byte(data) or 0
if format > 3 and format < 32 then return redis.error_reply('TTLIMIT_TOO_NEW key') end
if has_time == 0 then
  local time = redis.call('TIME')
  now_us = time[1] * 1e6 + time[2]
end

local clock_offset_us, pause_end_us, queue_entries, states, is_modified = 0, 0, {}, {}, false
local loaded_states
if data then
  local is_valid, written_at_us, offset_us, stored_pause_end_us, stored_entries
  is_valid, written_at_us, offset_us, stored_pause_end_us, stored_entries, loaded_states = pcall(decode_record, data)
  if not is_valid and command == RESET then
    redis.call('DEL', KEYS[1])
    return ''
  end
  if not is_valid then return redis.error_reply('TTLIMIT_DAMAGED key') end
  if command == READ then return pack('<d', now_us) .. data end
  local record_time_us = now_us + offset_us
  if record_time_us < written_at_us then
    if written_at_us - record_time_us > MAX_CLOCK_SKEW_US then
      offset_us, is_modified = written_at_us - now_us, true
      for _, encoded in ipairs(loaded_states) do
        if encoded.is_calendar then encoded.expires_at_us = encoded.expires_at_us + (written_at_us - record_time_us) end
      end
    end
    record_time_us = written_at_us
  end
  for index = 1, #loaded_states do
    local encoded = loaded_states[index]
    if encoded.expires_at_us + MAX_CATCH_UP_US >= record_time_us then states[#states + 1] = encoded end
  end
  for index = 1, #stored_entries do
    local entry = stored_entries[index]
    if entry.expires_at_us > record_time_us then queue_entries[#queue_entries + 1] = entry end
  end
  if stored_pause_end_us > record_time_us then pause_end_us = stored_pause_end_us end
  if #states > 0 or #queue_entries > 0 or pause_end_us > 0 then now_us, clock_offset_us = record_time_us, offset_us end
end
if command == READ then return pack('<d', now_us) end
local pause_us = pause_end_us > 0 and pause_end_us - now_us or 0

for index = 1, calendar_window and rate_count or 0 do
  local rate, now_wall_us = rates[index], now_us - clock_offset_us
  if rate.boundaries then
    if now_wall_us < rate.boundaries[1] or now_wall_us >= rate.boundaries[4] then
      return redis.error_reply('TTLIMIT_CLOCK_SKEW key')
    end
    rate.wall_offset_us = clock_offset_us
  end
end

local function find_state(id)
  for index = 1, #states do
    if states[index].id == id then return states[index] end
  end
end

for index = 1, data and rate_count or 0 do
  local rate = rates[index]
  local encoded = find_state(rate.id)
  local state = encoded and rate.algorithm.decode(encoded)
  if token_bucket and rate.state_type ~= CALENDAR then
    local paired_id = rate.id + (rate.state_type == LOG and 2 or -2)
    rate.encoded_v1 = find_state(rate.id + 2 * (BUCKET_V1 - rate.state_type))
    if not state and rate.encoded_v1 then
      state = token_bucket.decode_v1(rate, rate.encoded_v1)
      if rate.state_type == LOG then state = merge_usage(rate, nil, paired_id, state, now_us) end
    end
    local paired = find_state(paired_id)
    if paired then
      local paired_state = get_algorithm(floor(paired_id / 2) % 4).decode(paired)
      state = merge_usage(rate, state, paired_id, paired_state, now_us)
    end
  end
  for retired_index = 0, rate.is_migration_target and retired_count - 1 or -1 do
    local min_period_us, max_period_us, age_us = unpack('<ddd', request, retired_cursor + 24 * retired_index)
    for _, source in ipairs(loaded_states) do
      local period_us, state_type = decode_state_id(source.id)
      local usage_expiry_us = source.expires_at_us - (state_type == CALENDAR and period_us + US_PER_HOUR or 0)
      if min_period_us <= period_us and period_us <= max_period_us and usage_expiry_us > now_us - age_us
        and source.id ~= rate.id and source.id % 2 == 0 and state_type ~= BUCKET_V1 then
        state = merge_usage(rate, state, source.id, get_algorithm(state_type).decode(source), now_us, now_us - age_us)
        local expiry_us = source.expires_at_us + (rate.is_aligned and rate.limit == 1 and period_us or 0)
        rate.source_expiry_us = max(rate.source_expiry_us or -INFINITY, expiry_us)
      end
    end
  end
  if state and not rate.boundaries then state = rate.algorithm.drop_expired(rate, state, now_us) end
  rate.encoded, rate.state = encoded, state
end

local function set_state(rate, expires_at_us, head, body, tail)
  local encoded = rate.encoded or { id = rate.id }
  if not rate.encoded then states[#states + 1] = encoded end
  encoded.expires_at_us, encoded.head, encoded.body, encoded.tail, is_modified = expires_at_us, head, body, tail, true
  if rate.encoded_v1 then rate.encoded_v1.expires_at_us = nil end
end

local function save_states()
  for index = 1, rate_count do
    local rate = rates[index]
    if rate.state then set_state(rate, rate.algorithm.encode(rate, rate.state)) else set_state(rate) end
  end
end

local function compute_delay(cost, queued_cost, queued_count)
  local max_delay_us = 0
  for index = 1, rate_count do
    local rate = rates[index]
    local delay_us = rate.algorithm.compute_delay(
      rate, rate.state, now_us, rate.counts_calls and 1 or cost, rate.counts_calls and queued_count or queued_cost)
    if delay_us > max_delay_us then max_delay_us = delay_us end
  end
  return max_delay_us
end

-- Returns the index and the decision of the most restrictive rate.
local function select_most_restrictive(cost, time_us, is_allowed)
  local selected, max_delay_us, min_calls, selected_remaining, selected_reset_us
  for index = 1, rate_count do
    local rate = rates[index]
    local effective_cost = rate.counts_calls and 1 or cost
    local delay_us = is_allowed and 0 or rate.algorithm.compute_delay(rate, rate.state, time_us, effective_cost, 0)
    local remaining, reset_us = rate.algorithm.describe(rate, rate.state, time_us)
    local remaining_calls = effective_cost > 1 and floor(remaining / effective_cost) or remaining
    if not selected or delay_us > max_delay_us or delay_us == max_delay_us
      and (remaining_calls < min_calls or remaining_calls == min_calls and reset_us > selected_reset_us) then
      selected, max_delay_us, min_calls, selected_remaining, selected_reset_us =
        index - 1, delay_us, remaining_calls, remaining, reset_us
    end
  end
  return selected, max_delay_us, selected_remaining, selected_reset_us
end

local function reserve(cost, delay_us)
  local snapshots = ''
  for index = 1, rate_count do
    local rate = rates[index]
    local effective_cost = rate.counts_calls and 1 or cost
    if effective_cost > 0 then
      rate.state = rate.algorithm.force_consume(rate, rate.state, now_us, effective_cost, delay_us)
    end
    if rate.state_type == BUCKET then
      local state = rate.state or { permits = 0, remainder = 0, refund_count = 0 }
      snapshots = snapshots .. pack('<i8i8i8', state.permits, state.remainder, state.refund_count)
    end
  end
  local selected, _, remaining, reset_us = select_most_restrictive(cost, now_us + delay_us, true)
  local timestamp_us = lease_set and cost > 0 and lease_set.get_newest_id(rates[1].state) or now_us + delay_us
  return pack('<BBi8i8dd', 1, selected, remaining, timestamp_us, reset_us, delay_us) .. snapshots
end

local function encode_decision(cost, queue_delay_us, ticket, retry_us)
  local selected, delay_us, remaining, reset_us = select_most_restrictive(cost, now_us, false)
  return pack('<BBi8i8ddddd', 0, selected, remaining, ticket, reset_us, delay_us, pause_us, queue_delay_us, retry_us)
end

-- Removes the entry `ticket`. Returns the cost and count of those before `arrival`.
local function remove_queue_entry(ticket, arrival)
  local queued_cost, queued_count = 0, 0
  for index = #queue_entries, 1, -1 do
    local entry = queue_entries[index]
    if entry.ticket == ticket then
      table.remove(queue_entries, index)
      is_modified = true
    elseif entry.ticket < arrival then
      queued_cost, queued_count = queued_cost + entry.cost, queued_count + 1
    end
  end
  return queued_cost, queued_count
end

local reply = ''
if command == PEEK then
  return encode_decision(argument, 0, 0, INFINITY)

elseif command == ACQUIRE then
  local max_delay_us, flags = argument, string.byte(request, cursor)
  local has_position, is_dry_run = flags % 2 == 1, flags >= 2
  local ticket, queued_cost, queued_count, delay_us = 0, 0, 0, 0
  local timeout_us, entry_ttl_us, age_us, priority, new_ticket, arrival, last_arrival, cost, first_cost, own_delay_us
  cursor = cursor + 1
  if has_position then
    local old_ticket
    old_ticket, timeout_us, entry_ttl_us, age_us, priority, cursor = unpack('<ddddd', request, cursor)
    new_ticket = now_us - priority * PRIORITY_SPAN_US
    last_arrival = new_ticket + PRIORITY_SPAN_US / 2
    ticket = math.abs(old_ticket - new_ticket) <= PRIORITY_SPAN_US / 2 and old_ticket or 0
    arrival = ticket ~= 0 and ticket or age_us > 0 and new_ticket - age_us or last_arrival
    queued_cost, queued_count = remove_queue_entry(old_ticket, arrival)
  end
  local reservations = has_position and {}
  while cursor <= #request do
    cost, cursor = unpack('<d', request, cursor)
    own_delay_us = max(compute_delay(cost, 0, 0), pause_us)
    delay_us = queued_count > 0 and max(compute_delay(cost, queued_cost, queued_count), own_delay_us) or own_delay_us
    if delay_us > max_delay_us then break end
    local reservation = reserve(cost, own_delay_us)
    first_cost = first_cost or cost
    if has_position then  -- a batch may be long, so it is concatenated once
      reservations[#reservations + 1] = reservation
      if arrival ~= last_arrival then arrival, queued_cost, queued_count = last_arrival, remove_queue_entry(nil, last_arrival) end
    else
      reply = reply .. reservation
    end
  end
  if has_position then reply = table.concat(reservations) end

  local entry
  if is_dry_run and first_cost then
    entry = ticket ~= 0 and { ticket = ticket, cost = first_cost, expires_at_us = now_us + max_delay_us + entry_ttl_us }
  else
    local should_save = first_cost
    for index = 1, cost and 0 or rate_count do should_save = should_save or rates[index].state end
    if should_save then save_states() end
    -- After a rejection, extend the expiry of each state that outlives what it was derived from.
    for index = 1, not should_save and (token_bucket or retired_count > 0) and rate_count or 0 do
      local rate = rates[index]
      if rate.state then
        local expires_at_us, head, body, tail = rate.algorithm.encode(rate, rate.state)
        local stored_expiry_us = rate.encoded and rate.encoded.expires_at_us or -INFINITY
        if expires_at_us > max(stored_expiry_us, rate.source_expiry_us or -INFINITY) then
          set_state(rate, expires_at_us, head, body, tail)
        end
      end
    end
    if delay_us > max_delay_us then
      local retry_us = has_position and min(delay_us - max_delay_us, POLL_INTERVAL_US * (1 + queued_count)) or INFINITY
      ticket = 0
      if has_position and delay_us <= timeout_us and #queue_entries < MAX_QUEUE_ENTRIES then
        local last_entry = queue_entries[queued_count]
        ticket = arrival ~= last_arrival and arrival or max(new_ticket, last_entry and last_entry.ticket or new_ticket)
        for index = 1, #queue_entries do
          if queue_entries[index].ticket == ticket then ticket = ticket + 1 end
        end
        entry = { ticket = ticket, cost = cost, expires_at_us = now_us + floor(1.5 * retry_us) + entry_ttl_us }
      end
      reply = reply .. encode_decision(cost, delay_us > own_delay_us and delay_us or 0, ticket, retry_us)
    end
  end
  if entry then
    local index = #queue_entries
    while index > 0 and queue_entries[index].ticket > entry.ticket do index = index - 1 end
    table.insert(queue_entries, index + 1, entry)
    is_modified = true
  end

elseif command == DEQUEUE then
  remove_queue_entry(argument, -INFINITY)

elseif command == RENEW then
  rates[1].state, reply = lease_set.renew(rates[1], rates[1].state, now_us, request, cursor)
  save_states()

elseif command == RESET then
  states, pause_end_us, is_modified = {}, 0, true

elseif command == PAUSE then
  if argument > pause_us then pause_end_us, is_modified = now_us + argument, true end

elseif command == ADJUST then
  local timestamp_us, reserved_cost, refund_ttl_us, mode
  timestamp_us, reserved_cost, refund_ttl_us, mode, cursor = unpack('<dddB', request, cursor)
  for _, rate in ipairs(rates) do
    local old_cost = rate.counts_calls and 1 or reserved_cost
    local new_cost = mode == CANCEL and 0 or rate.counts_calls and 1 or argument
    local kept_cost = mode == SETTLE and min(old_cost, new_cost) or 0
    local reservation = { timestamp_us = timestamp_us, cost = old_cost }
    if rate.state_type == BUCKET then
      reservation.permits, reservation.remainder, reservation.refund_count, cursor = unpack('<ddd', request, cursor)
    end
    if rate.state and max(now_us - timestamp_us, 0) < refund_ttl_us and old_cost > kept_cost then
      rate.state = rate.algorithm.refund(rate, rate.state, now_us, reservation, old_cost - kept_cost)
      if mode ~= SETTLE and rate.state_type == WINDOW and rate.state.used_count == 0 then rate.state = nil end
    end
    if new_cost > kept_cost then
      local delay_us = mode == RESCHEDULE and max(timestamp_us - now_us, -rate.margin_us) or 0
      rate.state = rate.algorithm.force_consume(rate, rate.state, now_us, new_cost - kept_cost, delay_us)
    end
  end
  save_states()
end

if is_modified then
  local record, last_expiry_us = encode_record(now_us, clock_offset_us, pause_end_us, queue_entries, states)
  if record then
    redis.call('SET', KEYS[1], record, 'PX', string.format('%d', floor((last_expiry_us - now_us) / 1000) + 1000))
  elseif data then
    redis.call('DEL', KEYS[1])
  end
end
return reply
