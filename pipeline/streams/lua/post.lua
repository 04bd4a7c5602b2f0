-- Drops what the sender has read from its own inbox, and adds letters to others'. An unused inbox expires.
-- ARGV: the sender's inbox, the last entry that it read, a lifetime in ms; then inbox and body for each letter.

local own = run .. 'inbox:' .. ARGV[1]
-- A letter may be lost, so it need not reach the append-only file or a replica. fakeredis has neither.
if redis.set_repl then redis.set_repl(redis.REPL_NONE) end
ignore_maxmemory()
if ARGV[2] ~= '0' then
  redis.call('XTRIM', own, 'MINID', ARGV[2])
  redis.call('XDEL', own, ARGV[2])
end
for i = 4, #ARGV, 2 do
  redis.call('XADD', run .. 'inbox:' .. ARGV[i], '*', 'body', ARGV[i + 1])
  redis.call('PEXPIRE', run .. 'inbox:' .. ARGV[i], ARGV[3])
end
return 0
