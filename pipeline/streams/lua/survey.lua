-- Reads the state of a run, and changes nothing. ARGV: streams to describe, besides those served.
-- Returns the time, the counts, the load of `results`, the number of dead letters, the version, and for each stream
-- {name, length, oldest entry, {{consumer, end of its lease, jobs held, info}, ...}}.

local names, streams = redis.call('SMEMBERS', run .. 'served'), {}
for _, stream in ipairs(ARGV) do
  if redis.call('SISMEMBER', run .. 'served', stream) == 0 then names[#names + 1] = stream end
end

for i, stream in ipairs(names) do
  local held, consumers = {}, {}
  local summary = redis.pcall('XPENDING', run .. stream, GROUP)
  for _, line in ipairs(type(summary) == 'table' and summary[4] or {}) do held[line[1]] = tonumber(line[2]) end

  for _, consumer in ipairs(redis.call('ZRANGE', run .. 'leases:' .. stream, 0, -1)) do
    consumers[#consumers + 1] = {
      consumer,
      tonumber(redis.call('ZSCORE', run .. 'leases:' .. stream, consumer)),
      held[consumer] or 0,
      redis.call('HGET', run .. 'info:' .. stream, consumer) or '{}',
    }
  end
  local oldest = redis.call('XRANGE', run .. stream, '-', '+', 'COUNT', 1)[1]
  local length = redis.call('XLEN', run .. stream)
  if stream == GENERATE then
    oldest = oldest or redis.call('XRANGE', run .. BACKLOG, '-', '+', 'COUNT', 1)[1]
    length = length + redis.call('XLEN', run .. BACKLOG)
  end
  streams[i] = { stream, length, oldest and oldest[1] or '', consumers }
end

return {
  now(),
  redis.call('HGETALL', run .. 'counts'),
  redis.call('HGETALL', run .. 'load:' .. RESULTS),
  redis.call('XLEN', run .. 'dead'),
  current_version(),
  streams,
}
