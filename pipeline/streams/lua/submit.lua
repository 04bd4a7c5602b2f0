-- Accepts jobs in order until the reply's budget is spent. A known id is passed over.
-- ARGV: reply, its lifetime in ms, producer, its last call, this call, most jobs, most bytes;
-- then id, route, cost, body for each job.
-- Returns nothing if Redis has lost writes; else, for each job dealt with, 1 if it is new and 0 if it was known.

if not intact(ARGV[3], ARGV[4]) then return false end
local reply, max_jobs, max_bytes = ARGV[1], tonumber(ARGV[6]), tonumber(ARGV[7])
local load = fields(redis.call('HGETALL', run .. 'load:' .. reply))
local jobs, bytes = tonumber(load.jobs or 0), tonumber(load.bytes or 0)
local verdicts = {}

for i = 8, #ARGV, 4 do
  local id, cost = ARGV[i], ARGV[i + 2]
  if locate(reply, id) or (reply == RESULTS and redis.call('ZSCORE', run .. 'done', id)) then
    verdicts[#verdicts + 1] = 0
  elseif jobs > 0 and (jobs >= max_jobs or bytes + tonumber(cost) > max_bytes) then
    break
  else
    forward({ id = id, reply = reply, route = ARGV[i + 1], body = ARGV[i + 3] }, cost, true)
    jobs, bytes = jobs + 1, bytes + cost
    verdicts[#verdicts + 1] = 1
  end
end
if jobs > tonumber(load.jobs or 0) then
  redis.call('HSET', run .. 'load:' .. reply, 'jobs', jobs, 'bytes', string.format('%.0f', bytes))
end
keep_alive(reply, ARGV[2])
witness(reply, ARGV[3], ARGV[5])
return verdicts
