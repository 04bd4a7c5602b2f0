-- Ends jobs wherever they are: a cancellation, or the owner's word that it has the outcome.
-- ARGV: reply, how many committed ids to remember (0: not these), for how many ms; then the ids.

local reply, remembered = ARGV[1], tonumber(ARGV[2])
local done, time = run .. 'done', now()

ignore_maxmemory()
for i = 4, #ARGV do
  forget(reply, ARGV[i])
  if remembered > 0 then redis.call('ZADD', done, time, ARGV[i]) end
end

if remembered > 0 then trim_done(remembered, ARGV[3]) end
if reply ~= RESULTS and redis.call('EXISTS', run .. 'ledger:' .. reply) == 0 then
  redis.call('DEL', run .. 'reply:' .. reply)
end
return 0
