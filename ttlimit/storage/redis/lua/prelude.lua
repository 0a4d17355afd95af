-- The script is this file, the algorithms that a limiter needs, codec.lua, migration.lua and
-- record.lua. Each is the port of the Python module of the same name, which documents it.
-- Lua's numbers are doubles, so no product may exceed 2^53. Times are in microseconds. A state is
-- a table that is updated in place, or nil.
local pack, unpack, sub = struct.pack, struct.unpack, string.sub
local floor, min, max, INFINITY = math.floor, math.min, math.max, math.huge
local WINDOW, LOG, BUCKET, BUCKET_V1, CALENDAR, LEASES = 0, 1, 2, 3, 4, 5
local MAX_CATCH_UP_US, US_PER_HOUR = 2e4, 3600e6
local fixed_window, sliding_log, token_bucket, calendar_window, lease_set
