-- Hands a consumer jobs: first those whose holder's lease is over, then new ones.
-- ARGV: stream, consumer, lease in ms, most jobs, most attempts (0: no limit), the attempt from which a
-- job runs alone, and whether to reclaim from the silent (1) or only what was given back (0).
-- Returns {entry, attempt, id, reply, route, body, code, message} for each.

local stream, consumer, lease, room = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local max_attempts, alone_from, reclaim = tonumber(ARGV[5]), tonumber(ARGV[6]), ARGV[7] == '1'
local key, leases = run .. stream, run .. 'leases:' .. stream
local taken = {}

local function bury(job, reason)
  redis.call('XADD', run .. 'dead', 'MAXLEN', 1000, '*', 'stream', stream, 'id', job.id or '',
    'reply', job.reply or '', 'route', job.route or '', 'body', job.body or '', 'message', reason)
end

local function consider(entry, flat, attempt)
  local job = fields(flat)
  if not (job.id and job.reply and job.body) then
    bury(job, 'the entry lacks an id, a reply or a body')
    return remove(stream, entry)
  end
  local place = live(job.reply, job.id, stream, entry)
  if not place then return remove(stream, entry) end
  if max_attempts > 0 and attempt > max_attempts then
    job.code = 'dead_lettered'
    job.message = max_attempts .. ' workers died or hung while they held this job at ' .. stream
    bury(job, job.message)
    forward(job, place.cost)
    return remove(stream, entry)
  end
  if stream == 'reply:' .. RESULTS then
    -- What a trainer holds costs no budget, so it may hold any amount between two checkpoints.
    refund(RESULTS, place)
    record(RESULTS, job.id, place)
  end
  taken[#taken + 1] =
    { entry, attempt, job.id, job.reply, job.route or '', job.body, job.code or '', job.message or '' }
end

local function take_over(holder)
  local pending = held_by(stream, holder, room)
  if #pending < 1 then return dismiss(stream, holder) end
  for _, line in ipairs(pending) do
    local entry, attempt = line[1], line[4] + 1
    local alone = max_attempts > 0 and attempt >= alone_from
    if alone and #taken > 0 then room = 0 return end
    local claimed = redis.call('XCLAIM', key, GROUP, consumer, 0, entry)[1]
    if claimed then consider(entry, claimed[2], attempt) else remove(stream, entry) end
    if holder ~= RELEASED then count('reclaimed') end
    room = alone and 0 or room - 1
    if room == 0 then return end
  end
  dismiss(stream, holder)
end

ignore_maxmemory()
ensure_group(stream)
local time = now()
redis.call('ZADD', leases, time + lease, consumer)

for _, holder in ipairs(redis.call('ZRANGEBYSCORE', leases, 0, reclaim and time or 0)) do
  if room > 0 then take_over(holder) end
end
if room > 0 then
  local read = redis.call('XREADGROUP', 'GROUP', GROUP, consumer, 'COUNT', room, 'STREAMS', key, '>')
  for _, item in ipairs(read and read[1] and read[1][2] or {}) do
    consider(item[1], item[2], 1)
    room = room - 1
  end
end

if room == 0 then ring(stream) else redis.call('DEL', run .. 'bell:' .. stream) end
return taken
