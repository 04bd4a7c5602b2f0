-- Pacing: a group leaves the backlog only if a trainer will use it before it is too stale.
--
-- Faster groups can still overtake a slow one until it is stale. It then goes back to the backlog, and starts
-- before all others. While it runs again, groups start only on the version that it started on. Those are no more
-- than the trainers can use in time, so their last batch cannot fill without it.

local function wake_paced_stages()
  for stream in pairs(backlogs()) do wake(stream) end
end

-- Returns how many jobs for the trainers have left the backlogs, and are not yet taken by a trainer.
local function groups_in_flight()
  local jobs = tonumber(redis.call('HGET', run .. 'load:' .. RESULTS, 'jobs') or 0)
  for _, backlog in pairs(backlogs()) do jobs = jobs - redis.call('XLEN', run .. backlog) end
  return jobs
end

-- Returns how many groups the live trainers allow in flight, all together.
local function total_demand()
  local demand = 0
  for _, trainer in ipairs(redis.call('ZRANGEBYSCORE', run .. 'leases:' .. RESULTS_STREAM, now(), '+inf')) do
    demand = demand + (redis.call('HGET', run .. 'wants', trainer) or 0)
  end
  return demand
end

-- Returns the oldest version on which a regenerated group started that is still at a stage, or nil.
local function oldest_regenerating()
  while true do
    local id = redis.call('ZRANGE', run .. 'regenerating', 0, 0)[1]
    if not id then return nil end
    local location = get_location(RESULTS, id)
    if location and string.match(location.stream, '^stage:') then
      return tonumber(redis.call('ZSCORE', run .. 'regenerating', id))
    end
    redis.call('ZREM', run .. 'regenerating', id)
  end
end

-- Returns how many groups a worker may start, up to `max_groups`. While pacing is on, a group starts only
-- on the current weights, only if a live trainer wants it, and only if it cannot displace a regenerated one.
local function admission_limit(worker_version, max_groups)
  if redis.call('EXISTS', run .. 'paced') == 0 then return max_groups end
  local version = current_version()
  if math.min(worker_version, oldest_regenerating() or version) < version then return 0 end
  return math.min(max_groups, total_demand() - groups_in_flight())
end

-- Returns the item of a backlog that starts next: a regenerated group, or else the oldest.
local function next_to_start(backlog)
  while true do
    local id = redis.call('LPOP', run .. 'stale:' .. backlog)
    if not id then return redis.call('XRANGE', run .. backlog, '-', '+', 'COUNT', 1)[1] end
    local location = get_location(RESULTS, id)
    if location and location.stream == backlog then
      redis.call('ZADD', run .. 'regenerating', current_version(), id)
      return redis.call('XRANGE', run .. backlog, location.entry, location.entry)[1]
    end
  end
end

-- Moves one job from a paced stage's backlog to its stream. Its `queued` entry keeps its age.
local function admit(stage_stream)
  local backlog = backlog_of(stage_stream)
  local item = next_to_start(backlog)
  if not item then return end
  local entry = item[1]
  local job = to_map(item[2])
  local location = job.id and live_location(RESULTS, job.id, backlog, entry)
  if location then append(stage_stream, job, location, 'queued', entry) end
  redis.call('XDEL', run .. backlog, entry)
end

-- Returns how many jobs of a backlog wait because no trainer wants them yet.
local function held_back(backlog)
  if redis.call('EXISTS', run .. 'paced') == 0 then return 0 end
  local wanted = math.max(0, total_demand() - groups_in_flight())
  return math.max(0, redis.call('XLEN', run .. backlog) - wanted)
end

-- Returns the name and the report of a stream's live worker that is best placed to serve a version, or nil.
-- It takes jobs, has not refused that version, has its engine up, and holds the latest version, in that order.
-- The search starts with those heard from last, and ends at the first page with one that meets the first three.
local function best_worker(stream, version)
  local page_size = 8
  local best, best_info, best_rank = nil, nil, -1
  local leases = run .. 'leases:' .. stream
  local scanned = 0
  repeat
    local page = redis.call('ZREVRANGEBYSCORE', leases, '+inf', '(' .. now(), 'LIMIT', scanned, page_size)
    for _, worker in ipairs(page) do
      local info = cjson.decode(redis.call('HGET', run .. 'info:' .. stream, worker) or '{}')
      local rank = (info.refusing ~= true and 4 or 0) + (info.refused ~= version and 2 or 0)
      rank = rank + (info.starting ~= true and 1 or 0) + (tonumber(info.version) or 0) / 2 ^ 32
      if rank > best_rank then best, best_info, best_rank = worker, info, rank end
    end
    scanned = scanned + page_size
  until #page < page_size or best_rank >= 7
  return best, best_info
end

-- Turns pacing on. For `lease_ms`, no other consumer can turn it off.
local function hold_pacing(lease_ms)
  redis.call('SET', run .. 'paced', 1)
  redis.call('SET', run .. 'pacing_lease', 1, 'PX', lease_ms)
end

-- Records how many groups may be in flight for a trainer.
local function set_demand(trainer, groups)
  redis.call('HSET', run .. 'wants', trainer, groups)
  wake_paced_stages()
end
