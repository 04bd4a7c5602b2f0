-- Reads the state of a run, and changes nothing. Follows pacing.lua and publishers.lua.
-- Returns the time, the counts, the load of `results`, the number of dead letters, the version, the live
-- publishers, for each stream {name, length, jobs that wait for a trainer, oldest entries, consumers, start of
-- a load}, and what only a diagnosis needs. A consumer is {name, end of its lease, jobs held, info}.

local in_full = ARGV[1] == '1' -- whether to read all that a diagnosis needs
local brief = ARGV[2] == '1' -- whether to describe only each stage's best worker, as if it held no jobs
local FIRST_STREAM = 3 -- stages that have jobs are described too, and unless `brief`, streams that have a consumer

local function describe_consumers(stream, names, per_consumer)
  local held = {}
  for _, row in ipairs(per_consumer or {}) do held[row[1]] = tonumber(row[2]) end

  local consumers = {}
  for _, consumer in ipairs(names) do
    consumers[#consumers + 1] = {
      consumer,
      tonumber(redis.call('ZSCORE', run .. 'leases:' .. stream, consumer)),
      held[consumer] or 0,
      redis.call('HGET', run .. 'info:' .. stream, consumer) or '{}',
    }
  end
  return consumers
end

-- Returns the id under which a stream's first job was queued, or ''. This reads its body, which may be large.
local function first_entry(stream)
  local item = redis.call('XRANGE', run .. stream, '-', '+', 'COUNT', 1)[1]
  return item and (to_map(item[2]).queued or item[1]) or ''
end

local silent = {} -- by stream, the consumers that were removed lately as their leases had expired
if in_full then
  local found = redis.call('ZRANGEBYSCORE', run .. 'silent', now() - SILENT_MS, '+inf')
  for _, member in ipairs(found) do
    local stream, name = string.match(member, '^(%S+) (.*)$')
    local lease_end = tonumber(redis.call('ZSCORE', run .. 'silent', member))
    silent[stream] = silent[stream] or {}
    if not redis.call('ZSCORE', run .. 'leases:' .. stream, name) then
      table.insert(silent[stream], { name, lease_end, 0, redis.call('HGET', run .. 'info:silent', member) or '{}' })
    end
  end
end

-- A paced stage's backlog counts as part of its queue.
local function describe(stream)
  local names, pending
  if brief and stream ~= RESULTS_STREAM then
    names = { (best_worker(stream, current_version())) }
  else
    names = redis.call('ZRANGE', run .. 'leases:' .. stream, 0, -1)
    pending = redis.pcall('XPENDING', run .. stream, GROUP)
  end
  if type(pending) ~= 'table' then pending = {} end
  local backlog = backlog_of(stream)

  local length = redis.call('XLEN', run .. stream)
  if backlog then length = length + redis.call('XLEN', run .. backlog) end
  local waiting_for_trainer = backlog and held_back(backlog) or 0
  local consumers = describe_consumers(stream, names, pending[4])
  if not in_full then return { stream, length, waiting_for_trainer, {}, consumers, 0 } end

  local oldest = {}
  if backlog then
    oldest = { first_entry(stream), first_entry(backlog) }
    if results_fill_budget() then waiting_for_trainer = redis.call('XLEN', run .. backlog) end
  elseif stream ~= RESULTS_STREAM then
    -- Entries are delivered in order, so one that is held is older than any that was never delivered.
    oldest = { pending[2] or first_entry(stream) }
  end
  for _, consumer in ipairs(silent[stream] or {}) do consumers[#consumers + 1] = consumer end
  local loading_since = tonumber(redis.call('GET', run .. 'loading:' .. stream) or 0)
  return { stream, length, waiting_for_trainer, oldest, consumers, loading_since }
end

-- Returns whether the run is paced, when it last lost data, whether its publisher has gone silent, when each
-- producer's lease ends, and the roster.
local function describe_rest()
  local producers = {}
  for _, name in ipairs(redis.call('ZRANGE', run .. 'producers', 0, -1)) do
    producers[#producers + 1] = tonumber(redis.call('ZSCORE', run .. 'producers', name))
  end
  return {
    redis.call('EXISTS', run .. 'paced'),
    tonumber(redis.call('GET', run .. 'data_lost') or 0),
    redis.call('ZCOUNT', run .. 'publishers', 0, now()),
    producers,
    redis.call('HGETALL', run .. 'roster'),
  }
end

local selected = {}
for stream in pairs(silent) do selected[stream] = true end
for i = FIRST_STREAM, #ARGV do selected[ARGV[i]] = true end
for _, stream in ipairs(redis.call('SMEMBERS', run .. 'served')) do
  if not brief or redis.call('XLEN', run .. stream) > 0 then selected[stream] = true end
end
for _, stream in ipairs(redis.call('SMEMBERS', run .. 'named_stages')) do
  if redis.call('XLEN', run .. stream) > 0 then selected[stream] = true end
end
for stream, backlog in pairs(backlogs()) do
  if redis.call('XLEN', run .. stream) + redis.call('XLEN', run .. backlog) > 0 then selected[stream] = true end
end

local streams = {}
for stream in pairs(selected) do streams[#streams + 1] = describe(stream) end

return {
  now(),
  redis.call('HGETALL', run .. 'counts'),
  redis.call('HGETALL', run .. 'load:' .. RESULTS),
  redis.call('XLEN', run .. 'dead'),
  current_version(),
  live_publishers(),
  streams,
  in_full and describe_rest() or { 0, 0, 0, {}, {} },
}
