-- Adds a worker's figures and finished jobs to the run's history, and deletes the oldest that exceed a budget.
-- A job is of the part `groups` or `failures`. They share a budget, but no group pushes out the latest failures.

local max_job_bytes = tonumber(ARGV[1])
local max_figure_bytes = tonumber(ARGV[2])
local interval_seconds = tonumber(ARGV[3])
local added = cjson.decode(ARGV[4]) -- {tokens, tallies: {owner: {means: {name: {total, count}}}}}
local FIRST_JOB = 5 -- then part, owner, id, body, code, message and images for each job

local GROUPS = run .. 'history:groups'
local FIGURES = run .. 'history:figures'
-- The entries in GROUPS with their sizes, so that deleting one need not read it
local SIZES = { groups = run .. 'history:sizes', failures = run .. 'history:failures' }
local IMAGES = run .. 'history:images'
local BYTES = run .. 'history:bytes'
local MAX_PARTS = 64 -- of the reward, in an interval; with a name for each job, one would fill the budget
local FAILURE_SHARE = 1 / 4 -- of the budget, which groups cannot take from failures
local MAX_IMAGE_SHARE = { groups = 1 / 4, failures = 1 / 32 } -- for one job; its later images are not kept
-- About what Redis needs beside an entry's values. A failure outlives its neighbours in a node of the stream,
-- and Redis frees only whole nodes.
local ENTRY_OVERHEAD = { groups = 128, failures = 4096 }

-- Changes the count of a part's bytes, and returns it.
local function resize(part, change) return redis.call('HINCRBY', BYTES, part, change) end

-- Keeps images beyond their job, which must still hold them. Returns those that fit, and their bytes.
local function keep_images(part, hashes)
  local kept, bytes = {}, 0
  for hash in string.gmatch(hashes, '%x+') do
    local size = redis.call('STRLEN', run .. 'image:' .. hash)
    if bytes + size > max_job_bytes * MAX_IMAGE_SHARE[part] then break end
    redis.call('HINCRBY', IMAGES, hash, 1)
    kept[#kept + 1] = hash
    bytes = bytes + size
  end
  return table.concat(kept, ','), bytes
end

local function drop_images(hashes)
  for hash in string.gmatch(hashes, '%x+') do
    if redis.call('HINCRBY', IMAGES, hash, -1) <= 0 then
      redis.call('HDEL', IMAGES, hash)
      collect_image(hash)
    end
  end
end

-- Returns the part that must lose its oldest job, or nil if the jobs fit into their budget.
local function part_to_trim()
  local bytes = redis.call('HMGET', BYTES, 'groups', 'failures')
  local groups, failures = tonumber(bytes[1]), tonumber(bytes[2])
  if groups + failures <= max_job_bytes then return nil end
  return failures > max_job_bytes * FAILURE_SHARE and 'failures' or 'groups'
end

local function drop_oldest(part)
  local entry, size, images = string.match(redis.call('LPOP', SIZES[part]), '^(%S+) (%d+) ?(.*)$')
  redis.call('XDEL', GROUPS, entry)
  drop_images(images)
  resize(part, 0 - size)
end

local function keep_job(part, owner, id, body, code, message, hashes)
  local images, image_bytes = keep_images(part, hashes)
  local entry = redis.call('XADD', GROUPS, '*', 'owner', owner, 'id', id, 'body', body, 'code', code,
    'message', message)
  local size = #id + #body + #message + image_bytes + ENTRY_OVERHEAD[part]
  redis.call('RPUSH', SIZES[part], entry .. ' ' .. size .. (images == '' and '' or ' ' .. images))
  resize(part, size)
  for trimmed in part_to_trim do drop_oldest(trimmed) end
end

local function is_part(name) return string.sub(name, 1, 7) == 'reward/' end

-- A part that finds no room is left out for the whole interval, so the means that are kept are exact.
local function merge_tally(tallies, owner, tally)
  tallies[owner] = tallies[owner] or { means = {} }
  local means = tallies[owner].means
  local parts = 0
  for name in pairs(means) do
    if is_part(name) then parts = parts + 1 end
  end
  for name, mean in pairs(tally.means) do
    local is_new_part = is_part(name) and not means[name]
    if is_new_part then parts = parts + 1 end
    if not is_new_part or parts <= MAX_PARTS then
      local known = means[name] or { total = 0, count = 0 }
      means[name] = { total = known.total + mean.total, count = known.count + mean.count }
    end
  end
end

-- Returns the largest staleness that a live trainer reports, or nil.
local function trainers_staleness()
  local largest
  for _, trainer in ipairs(redis.call('ZRANGEBYSCORE', run .. 'leases:' .. RESULTS_STREAM, now(), '+inf')) do
    local staleness = cjson.decode(redis.call('HGET', run .. 'info:' .. RESULTS_STREAM, trainer) or '{}').staleness
    if type(staleness) == 'number' then largest = math.max(largest or 0, staleness) end
  end
  return largest
end

local function keep_figures()
  local start = math.floor(now() / 1000 / interval_seconds) * interval_seconds
  local last = redis.call('LINDEX', FIGURES, -1)
  local interval = last and cjson.decode(last)
  if not interval or interval.start < start then
    last = nil
    interval = { start = start, tokens = 0 }
  end
  interval.tokens = interval.tokens + added.tokens
  interval.staleness = trainers_staleness() or interval.staleness
  for owner, tally in pairs(added.tallies) do
    interval.tallies = interval.tallies or {}
    merge_tally(interval.tallies, owner, tally)
  end

  local encoded = cjson.encode(interval)
  if last then redis.call('LSET', FIGURES, -1, encoded) else redis.call('RPUSH', FIGURES, encoded) end
  local bytes = resize('figures', #encoded - #(last or ''))
  while bytes > max_figure_bytes do bytes = resize('figures', 0 - #redis.call('LPOP', FIGURES)) end
end

-- A count is only right while its list is there, and someone may have deleted that.
for part, list in pairs({ groups = SIZES.groups, failures = SIZES.failures, figures = FIGURES }) do
  if redis.call('EXISTS', list) == 0 then redis.call('HSET', BYTES, part, 0) end
end
if redis.call('EXISTS', SIZES.groups, SIZES.failures) == 0 then redis.call('DEL', IMAGES) end

keep_figures()
for i = FIRST_JOB, #ARGV, 7 do
  keep_job(ARGV[i], ARGV[i + 1], ARGV[i + 2], ARGV[i + 3], ARGV[i + 4], ARGV[i + 5], ARGV[i + 6])
end
for _, key in ipairs({ GROUPS, FIGURES, SIZES.groups, SIZES.failures, IMAGES, BYTES }) do
  redis.call('EXPIRE', key, HISTORY_TTL_SECONDS)
end
return 0
