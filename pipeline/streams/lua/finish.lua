-- Forwards, acknowledges and deletes, for the holder only. Running it twice changes nothing.
-- ARGV: stream, consumer; then entry, attempt, reply, id, route, body, code, message for each job.

local stream, consumer = ARGV[1], ARGV[2]

ignore_maxmemory()
for i = 3, #ARGV, 8 do
  local entry = ARGV[i]
  if holds(stream, consumer, entry, ARGV[i + 1]) then
    local job = { reply = ARGV[i + 2], id = ARGV[i + 3], route = ARGV[i + 4], body = ARGV[i + 5],
      code = ARGV[i + 6], message = ARGV[i + 7] }
    local place = live(job.reply, job.id, stream, entry)
    if place then
      if place.cost == '0' then -- a trainer sends back a stale group
        place.cost = #job.body
        redis.call('HINCRBY', run .. 'load:' .. job.reply, 'jobs', 1)
        redis.call('HINCRBY', run .. 'load:' .. job.reply, 'bytes', place.cost)
        if job.code == '' then count('regenerated') end
      end
      forward(job, place.cost)
      count((job.code == '' and 'finished:' or 'failed:') .. stream)
      if job.code ~= '' then count(job.code) end
    end
    remove(stream, entry)
  end
end
return 0
