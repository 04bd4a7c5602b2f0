-- Keeps a job's progress for whoever takes it next, and may give it back. For the holder only.
-- ARGV: stream, consumer, 'keep', 'release' or 'blame'; then entry, attempt, body ('': no news) for each job.

local stream, consumer, action = ARGV[1], ARGV[2], ARGV[3]

if action ~= 'keep' then ignore_maxmemory() end
for i = 4, #ARGV, 3 do
  local entry, attempt = ARGV[i], tonumber(ARGV[i + 1])
  if holds(stream, consumer, entry, attempt) then
    -- Protected, since progress is not worth an error when Redis is full.
    if ARGV[i + 2] ~= '' then redis.pcall('HSET', run .. 'saved:' .. stream, entry, ARGV[i + 2], entry .. ':at', attempt) end
    if action ~= 'keep' then release(stream, entry, action == 'blame' and attempt or attempt - 1) end
  end
end
return 0
