-- Forwards, acknowledges and deletes jobs, if this consumer still holds them. A second run changes nothing.

local stream = ARGV[1]
local consumer = ARGV[2]
local FIRST_JOB = 3 -- then entry, attempt, reply, id, route, body, code, message and added images for each job
local DROPPED = { stale = true, uniform_rewards = true } -- the codes of groups that are left out on purpose

-- Counts a job against the budget again. Its cost was refunded when a trainer took it. Its samples are gone,
-- and so it lets go of the images that workers added.
local function charge(job, location)
  if location.image_bytes then
    location.image_bytes = location.image_bytes + set_images(job.reply, job.id, (images_of(job.reply, job.id)))
  end
  location.cost = #job.body + (location.image_bytes or 0)
  redis.call('HINCRBY', run .. 'load:' .. job.reply, 'jobs', 1)
  redis.call('HINCRBY', run .. 'load:' .. job.reply, 'bytes', location.cost)
end

-- Tells each other worker that failed this job that the job was not at fault. An outage that this worker met
-- too says nothing of the others.
local function refute_failures(entry)
  local failed = failed_by(stream, entry)
  if failed[consumer] and redis.call('HEXISTS', run .. 'moved:' .. stream, entry .. ':delay') == 1 then return end
  for worker in pairs(failed) do
    if worker ~= consumer and redis.call('HEXISTS', run .. 'info:' .. stream, worker) == 1 then
      redis.call('HINCRBY', run .. 'refuted:' .. stream, worker, 1)
    end
  end
end

-- Sends a stale group back to its stage's backlog, where pacing starts it before the others.
local function regenerate(job, location)
  forward(job, location, true)
  redis.call('RPUSH', run .. 'stale:' .. get_location(job.reply, job.id).stream, job.id)
  count('regenerated')
end

local function finish(job, location)
  local has_code = job.code ~= ''
  if location.cost == '0' then -- a trainer sends back a stale group
    charge(job, location)
    if not has_code then return regenerate(job, location) end
  end
  forward(job, location)
  if has_code then count(job.code) end
  count((has_code and not DROPPED[job.code] and 'failed:' or 'finished:') .. stream)
end

-- True if a failover has undone the adding of a result's images. The job is then left to run again.
local function lacks_images(reply, id, hashes)
  if hashes == '' then return false end
  local held = image_set(redis.call('HGET', run .. 'images:' .. reply, id) or '')
  for hash in pairs(image_set(hashes)) do
    if not held[hash] then return true end
  end
  return false
end

ignore_maxmemory()
for i = FIRST_JOB, #ARGV, 9 do
  local entry = ARGV[i]
  local attempt = ARGV[i + 1]
  if holds(stream, consumer, entry, attempt) and not lacks_images(ARGV[i + 2], ARGV[i + 3], ARGV[i + 8]) then
    local job = {
      reply = ARGV[i + 2],
      id = ARGV[i + 3],
      route = ARGV[i + 4],
      body = ARGV[i + 5],
      code = ARGV[i + 6],
      message = ARGV[i + 7],
    }
    local location = live_location(job.reply, job.id, stream, entry)
    if location then finish(job, location) end
    -- A message without a code marks a job that is sent back undone, or with samples that no worker could do.
    if job.code == '' and job.message == '' then refute_failures(entry) end
    delete_entry(stream, entry)
  end
end
return 0
