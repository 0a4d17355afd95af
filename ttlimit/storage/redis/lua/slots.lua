local SLOT_RETRY_US, LEASE_SIZE = 1e5, 24

-- Rebuilds `state` from the leases that expire after `now_us`. Each id in the set `renewed_ids` is
-- removed from it, and its lease then expires at `renewed_expiry_us`.
local function repack_leases(state, now_us, renewed_ids, renewed_expiry_us)
  local leases, used_count, min_expiry_us, max_expiry_us = {}, 0, INFINITY, -INFINITY
  for index = 1, #state.leases, LEASE_SIZE do
    local lease_id, cost, expiry_us = unpack('<i8i8i8', state.leases, index)
    if renewed_ids[lease_id] then expiry_us, renewed_ids[lease_id] = renewed_expiry_us, nil end
    if expiry_us > now_us then
      leases[#leases + 1], used_count = pack('<i8i8i8', lease_id, cost, expiry_us), used_count + cost
      min_expiry_us, max_expiry_us = min(min_expiry_us, expiry_us), max(max_expiry_us, expiry_us)
    end
  end
  if #leases == 0 then return nil end
  return { used_count = used_count, min_expiry_us = min_expiry_us, max_expiry_us = max_expiry_us, leases = table.concat(leases) }
end

lease_set = {
  decode = function(encoded)
    local used_count, min_expiry_us, from = unpack('<i8i8', encoded.source, encoded.from)
    return {
      used_count = used_count, min_expiry_us = min_expiry_us, max_expiry_us = encoded.expires_at_us,
      leases = sub(encoded.source, from, encoded.to - 1),
    }
  end,

  encode = function(_, state)
    return state.max_expiry_us, pack('<i8i8', state.used_count, state.min_expiry_us), state.leases
  end,

  drop_expired = function(_, state, now_us)
    if now_us < state.min_expiry_us then return state end
    return repack_leases(state, now_us, {})
  end,

  get_newest_id = function(state)
    return (unpack('<i8', state.leases, #state.leases - LEASE_SIZE + 1))
  end,

  force_consume = function(rate, state, now_us, cost)
    local expiry_us, lease_id = now_us + rate.lease_timeout_us, state and max(now_us, lease_set.get_newest_id(state) + 1)
    state = state or { used_count = 0, min_expiry_us = expiry_us, max_expiry_us = expiry_us, leases = '' }
    state.used_count, state.leases = state.used_count + cost, state.leases .. pack('<i8i8i8', lease_id or now_us, cost, expiry_us)
    state.min_expiry_us, state.max_expiry_us = min(state.min_expiry_us, expiry_us), max(state.max_expiry_us, expiry_us)
    return state
  end,

  compute_delay = function(rate, state, _, cost, queued_cost)
    if (state and state.used_count or 0) + queued_cost + cost <= rate.max_cost then return 0 end
    return cost > rate.max_cost and INFINITY or SLOT_RETRY_US
  end,

  describe = function(rate, state)
    return max(rate.limit - (state and state.used_count or 0), 0), 0
  end,

  refund = function(_, state, _, reservation)
    local leases, low, high = state.leases, 0, #state.leases / LEASE_SIZE - 1
    while low < high do
      local middle = floor((low + high) / 2)
      if unpack('<i8', leases, middle * LEASE_SIZE + 1) < reservation.timestamp_us then low = middle + 1 else high = middle end
    end
    local lease_id, cost = unpack('<i8i8', leases, low * LEASE_SIZE + 1)
    if lease_id ~= reservation.timestamp_us then return state end
    state.used_count = state.used_count - cost
    state.leases = sub(leases, 1, low * LEASE_SIZE) .. sub(leases, (low + 1) * LEASE_SIZE + 1)
    return state.leases ~= '' and state or nil
  end,

  -- `request` holds the lease ids from `cursor` on. Returns the state, and the packed ids that it lacks.
  renew = function(rate, state, now_us, request, cursor)
    local missing_ids, reply = {}, {}
    for index = cursor, #request, 8 do missing_ids[unpack('<d', request, index)] = true end
    state = state and repack_leases(state, now_us, missing_ids, now_us + rate.lease_timeout_us)
    for index = cursor, #request, 8 do
      if missing_ids[unpack('<d', request, index)] then reply[#reply + 1] = sub(request, index, index + 7) end
    end
    return state, table.concat(reply)
  end,
}
