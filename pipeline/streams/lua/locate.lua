-- Tells an owner where its jobs are, and shows that the owner still lives.
-- ARGV: reply, its lifetime in ms, producer, its last call, this call; then the ids.
-- Returns nothing if Redis has lost writes, and otherwise for each id its stream, 'done' or 'unknown'.

local reply = ARGV[1]
if not intact(ARGV[3], ARGV[4]) then return false end
ignore_maxmemory()
keep_alive(reply, ARGV[2])
witness(reply, ARGV[3], ARGV[5])

local places = {}
for i = 6, #ARGV do
  local place = locate(reply, ARGV[i])
  if place then
    places[#places + 1] = place.stream == BACKLOG and GENERATE or place.stream
  else
    places[#places + 1] = reply == RESULTS and redis.call('ZSCORE', run .. 'done', ARGV[i]) and 'done' or 'unknown'
  end
end
return places
