-- Accepts jobs in order until the reply stream's budget is spent. A known id is skipped.
-- Returns nil if Redis has lost writes. Otherwise, for each job dealt with: 1 if new, 0 if known, and 2 if
-- known with another prompt. It stops at a job with an image that Redis lacks. The list then ends with the
-- hashes to store first: those of that job, and of the next few that the budget has room for.

local reply = ARGV[1]
local ttl_ms = ARGV[2] -- of an awaiting client's keys
local producer = ARGV[3]
local last_seq = ARGV[4] -- the number of the producer's last call
local seq = ARGV[5] -- the number of this call
local max_jobs = tonumber(ARGV[6])
local max_bytes = tonumber(ARGV[7])
-- After a space, a job's affinity may follow its route. The digest of its prompt and then its images may
-- follow its cost, each after a space.
local FIRST_JOB = 8 -- then id, route, cost and body for each job
local RESERVED_BYTES = 4 * 1024 * 1024
local MAX_WAITING_BYTES = 4 * 1024 * 1024 -- the cost of the jobs whose images are asked for at once

if not has_producer_seq(producer, last_seq) then
  note_data_loss()
  return false
end

-- The backlog that fills Redis may itself wait for awaited jobs: an episode's turns, a judge's calls, or the
-- trainer's evaluation. So their clients keep a small budget. The SET changes nothing, and fails if Redis is full.
if reply ~= RESULTS and type(redis.pcall('SET', run .. 'nothing', 1, 'XX')) == 'table' then
  max_bytes = math.min(max_bytes, RESERVED_BYTES)
  ignore_maxmemory()
end

local load = to_map(redis.call('HGETALL', run .. 'load:' .. reply))
local jobs_before = tonumber(load.jobs or 0)
local jobs = jobs_before
local bytes = tonumber(load.bytes or 0)
local accepted = {}
local missing = {}
local waiting = { jobs = 0, bytes = 0 } -- those that fit, from the first with a missing image on

local function is_over_budget(cost)
  local held = jobs + waiting.jobs
  return held > 0 and (held >= max_jobs or bytes + waiting.bytes + cost > max_bytes)
end

for i = FIRST_JOB, #ARGV, 4 do
  local route, affinity = string.match(ARGV[i + 1], '^(%S*) ?(.*)$')
  local job = { id = ARGV[i], reply = reply, route = route, body = ARGV[i + 3], affinity = affinity }
  local cost, prompt, images = string.match(ARGV[i + 2], '^(%S*) ?(%S*) ?(.*)$')
  local has_digest = reply == RESULTS and prompt ~= ''
  local known_in = get_location(reply, job.id) and 'prompts' or is_committed(reply, job.id) and 'prompts:done'
  if known_in then
    local known = has_digest and redis.call('HGET', run .. known_in, job.id)
    if #missing == 0 then accepted[#accepted + 1] = known and known ~= prompt and 2 or 0 end
  elseif is_over_budget(cost) or waiting.bytes >= MAX_WAITING_BYTES then
    break
  elseif #find_missing(images, missing) > 0 then
    waiting = { jobs = waiting.jobs + 1, bytes = waiting.bytes + cost }
  else
    forward(job, { cost = cost, image_bytes = images ~= '' and set_images(reply, job.id, images) or nil }, true)
    if has_digest then redis.call('HSET', run .. 'prompts', job.id, prompt) end
    jobs = jobs + 1
    bytes = bytes + cost
    accepted[#accepted + 1] = 1
  end
end

if jobs > jobs_before then
  redis.call('HSET', run .. 'load:' .. reply, 'jobs', jobs, 'bytes', string.format('%.0f', bytes),
    'max_bytes', ARGV[7])
end
extend_ttl(reply, ttl_ms)
set_producer_seq(reply, producer, seq)
for _, hash in ipairs(missing) do accepted[#accepted + 1] = hash end
return accepted
