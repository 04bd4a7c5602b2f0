-- Hands a consumer jobs: first those whose holder's lease is over, then new ones.
-- ARGV: stream, consumer, lease in ms, most jobs, most attempts (0: no limit), the attempt from which a
-- job runs alone, and whether to reclaim from the silent (1) or only what was given back (0). Then, for
-- a worker, the version that it holds; for a trainer, how many groups may be under way for it (-1: any).
-- Returns {entry, attempt, id, reply, route, body, code, message, whether it must run alone} for each.

local stream, consumer, lease, room = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local max_attempts, alone_from, reclaim = tonumber(ARGV[5]), tonumber(ARGV[6]), ARGV[7] == '1'
local level = tonumber(ARGV[8])
local key, leases = run .. stream, run .. 'leases:' .. stream
local taken = {}

local function bury(job, reason)
  redis.call('XADD', run .. 'dead', 'MAXLEN', 1000, '*', 'stream', stream, 'id', job.id or '',
    'reply', job.reply or '', 'route', job.route or '', 'body', job.body or '', 'message', reason)
end

-- Deliveries since the job last made progress, so that a long job may outlive any number of workers.
local function strikes(entry, attempt)
  if attempt == 1 then return 1 end
  return attempt + 1 - (redis.call('HGET', run .. 'saved:' .. stream, entry .. ':at') or 1)
end

local function consider(entry, flat, attempt, alone, saved)
  local job = fields(flat)
  if not (job.id and job.reply and job.body) then
    bury(job, 'the entry lacks an id, a reply or a body')
    return remove(stream, entry)
  end
  local place = live(job.reply, job.id, stream, entry)
  if not place then return remove(stream, entry) end
  if max_attempts > 0 and strikes(entry, attempt) > max_attempts then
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
  taken[#taken + 1] = { entry, attempt, job.id, job.reply, job.route or '', saved or job.body, job.code or '',
    job.message or '', alone and 1 or 0 }
end

local function take_over(holder)
  local pending = held_by(stream, holder, room)
  if #pending < 1 then return dismiss(stream, holder) end
  for _, line in ipairs(pending) do
    local entry, attempt = line[1], line[4] + 1
    local alone = max_attempts > 0 and strikes(entry, attempt) >= alone_from
    if alone and #taken > 0 then room = 0 return end
    local claimed = redis.call('XCLAIM', key, GROUP, consumer, 0, entry)[1]
    local saved = redis.call('HGET', run .. 'saved:' .. stream, entry)
    if claimed then consider(entry, claimed[2], attempt, alone, saved) else remove(stream, entry) end
    if holder ~= RELEASED then count('reclaimed') end
    room = alone and 0 or room - 1
    if room == 0 then return end
  end
  dismiss(stream, holder)
end

local function read_new()
  if room < 1 then return end
  local read = redis.call('XREADGROUP', 'GROUP', GROUP, consumer, 'COUNT', room, 'STREAMS', key, '>')
  for _, item in ipairs(read and read[1] and read[1][2] or {}) do
    consider(item[1], item[2], 1)
    room = room - 1
  end
end

-- When paced, a group starts only on the current weights, and only if a live trainer will want it in time.
local function allowance(time)
  if redis.call('EXISTS', run .. 'paced') == 0 then return room end
  if level < current_version() then return 0 end
  local spare = redis.call('XLEN', run .. BACKLOG) - (redis.call('HGET', run .. 'load:' .. RESULTS, 'jobs') or 0)
  for _, trainer in ipairs(redis.call('ZRANGEBYSCORE', run .. 'leases:reply:' .. RESULTS, time, '+inf')) do
    spare = spare + (redis.call('HGET', run .. 'wants', trainer) or 0)
  end
  return math.min(room, spare)
end

local function admit(most)
  if most < 1 then return end
  for _, item in ipairs(redis.call('XRANGE', run .. BACKLOG, '-', '+', 'COUNT', most)) do
    local job = fields(item[2])
    local place = job.id and live(RESULTS, job.id, BACKLOG, item[1])
    if place then append(GENERATE, job, place.cost) end
    redis.call('XDEL', run .. BACKLOG, item[1])
  end
  read_new()
end

local function pace()
  if level < 0 then
    if redis.call('DEL', run .. 'paced') > 0 then ring(GENERATE) end
  else
    redis.call('SET', run .. 'paced', 1)
    redis.call('HSET', run .. 'wants', consumer, level - #taken)
    ring(GENERATE)
  end
end

ignore_maxmemory()
ensure_group(stream)
local time = now()
redis.call('ZADD', leases, time + lease, consumer)

for _, holder in ipairs(redis.call('ZRANGEBYSCORE', leases, 0, reclaim and time or 0)) do
  if room > 0 then take_over(holder) end
end
read_new()
if stream == GENERATE and room > 0 then admit(allowance(time)) end
if stream == 'reply:' .. RESULTS then pace() end

rung = {}
if room == 0 then ring(stream) else redis.call('DEL', run .. 'bell:' .. stream) end
return taken
