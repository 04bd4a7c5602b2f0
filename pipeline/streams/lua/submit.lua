-- Accepts jobs in order until the reply stream's budget is spent. A known id is skipped.
-- Returns nil if Redis has lost writes. Otherwise, for each job dealt with: 1 if new, 0 if known, and 2 if
-- known with another prompt.

local reply = ARGV[1]
local ttl_ms = ARGV[2] -- of an awaiting client's keys
local producer = ARGV[3]
local last_seq = ARGV[4] -- the number of the producer's last call
local seq = ARGV[5] -- the number of this call
local max_jobs = tonumber(ARGV[6])
local max_bytes = tonumber(ARGV[7])
-- After a space, a job's affinity may follow its route, and the digest of its prompt may follow its cost.
local FIRST_JOB = 8 -- then id, route, cost and body for each job
local RESERVED_BYTES = 4 * 1024 * 1024

if not has_producer_seq(producer, last_seq) then return false end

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

for i = FIRST_JOB, #ARGV, 4 do
  local route, affinity = string.match(ARGV[i + 1], '^(%S*) ?(.*)$')
  local job = { id = ARGV[i], reply = reply, route = route, body = ARGV[i + 3], affinity = affinity }
  local cost, prompt = string.match(ARGV[i + 2], '^(%S*) ?(.*)$')
  local has_digest = reply == RESULTS and prompt ~= ''
  local known_in = get_location(reply, job.id) and 'prompts' or is_committed(reply, job.id) and 'prompts:done'
  if known_in then
    local known = has_digest and redis.call('HGET', run .. known_in, job.id)
    accepted[#accepted + 1] = known and known ~= prompt and 2 or 0
  elseif jobs > 0 and (jobs >= max_jobs or bytes + tonumber(cost) > max_bytes) then
    break
  else
    forward(job, cost, true)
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
return accepted
