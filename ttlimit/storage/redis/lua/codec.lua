-- `queue_entries` and `states` are lists, in stored order. A state's data is in `source`, from
-- index `from` up to `to`. After an update it is `head .. body .. tail` instead, and a deleted
-- state has no `expires_at_us`.
local function decode_format_1(data)
  assert(not lease_set)
  local state_type = token_bucket and BUCKET_V1 or sliding_log and LOG or WINDOW
  local written_at_us, pause_us, cursor = unpack('<i8i8', data, 2)
  local states = {}
  while cursor <= #data do
    local number, expires_at_us, value, entries
    number, expires_at_us, value, entries, cursor = unpack('<i8i8i8I4c0', data, cursor)
    local source = state_type == WINDOW and pack('<i8', value)
      or state_type == LOG and pack('<i8i8', value, 0) .. (entries == '' and pack('<i8i8', expires_at_us, value) or entries)
      or pack('<i8i8', written_at_us, value)
    local counts_calls = number % 2
    local id = (number - counts_calls) * 4 + state_type * 2 + counts_calls
    states[#states + 1] = { id = id, expires_at_us = expires_at_us, source = source, from = 1, to = #source + 1 }
  end
  return written_at_us, 0, written_at_us + pause_us, {}, states
end

local function decode_record(data)
  if string.byte(data) == 1 then return decode_format_1(data) end
  local format, written_at_us, clock_offset_us, pause_end_us, entry_count, state_count, cursor =
    unpack('<Bi8i8i8I2I4', data)
  assert(format == 2 or format == 3)
  local queue_entries, states = {}, {}
  for index = 1, entry_count do
    local ticket, cost, expires_at_us
    ticket, cost, expires_at_us, cursor = unpack('<i8i8i8', data, cursor)
    queue_entries[index] = { ticket = ticket, cost = cost, expires_at_us = expires_at_us }
  end
  for index = 1, state_count do
    local id, expires_at_us, length, from = unpack('<i8i8I4', data, cursor)
    cursor = from + length
    states[index] = { id = id, expires_at_us = expires_at_us, source = data, from = from, to = cursor }
    if id < 0 then
      local state_type = floor(-id / 2) % 32
      assert(state_type == CALENDAR and length == 40 or state_type == LEASES and length > 16 and length % 24 == 16)
      states[index].is_calendar = state_type == CALENDAR
    end
  end
  assert(cursor == #data + 1)
  return written_at_us, clock_offset_us, pause_end_us, queue_entries, states
end

-- Returns the record and its last expiry time, or nil if it is empty.
local function encode_record(now_us, clock_offset_us, pause_end_us, queue_entries, states)
  local format, later_states, state_count, last_expiry_us = 2, '', 0, max(now_us, pause_end_us)
  local head, body, tail = '', '', ''  -- the first state, which is concatenated only once
  for index = #states, 1, -1 do
    local state = states[index]
    if state.expires_at_us then
      later_states = head .. body .. tail .. later_states
      head, body, tail = state.head or sub(state.source, state.from, state.to - 1), state.body or '', state.tail or ''
      head = pack('<i8i8I4', state.id, state.expires_at_us, #head + #body + #tail) .. head
      state_count, last_expiry_us = state_count + 1, max(last_expiry_us, state.expires_at_us)
      if state.id < 0 then format = 3 end
    end
  end
  if state_count == 0 and #queue_entries == 0 and pause_end_us == 0 then return nil end
  local header = pack('<Bi8i8i8I2I4', format, now_us, clock_offset_us, pause_end_us, #queue_entries, state_count)
  if #queue_entries > 0 then
    local parts = { header }
    for index, entry in ipairs(queue_entries) do
      parts[index + 1] = pack('<i8i8i8', entry.ticket, entry.cost, entry.expires_at_us)
      last_expiry_us = max(last_expiry_us, entry.expires_at_us)
    end
    header = table.concat(parts)
  end
  return header .. head .. body .. tail .. later_states, last_expiry_us
end
