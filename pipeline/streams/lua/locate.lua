-- Tells an owner where its jobs are, and shows that the owner still lives.
-- ARGV: reply, its lifetime in ms, how many committed ids are remembered, when the owner last asked; the ids.
-- Returns the time, then for each id its stream, 'done' or 'lost'.

local reply = ARGV[1]
local done = run .. 'done'
keep_alive(reply, ARGV[2])

-- If ids committed since the last look have already been pushed out, an unknown id is most likely one of them.
local missing = 'lost'
if reply == RESULTS and redis.call('ZCARD', done) >= tonumber(ARGV[3])
  and redis.call('ZCOUNT', done, 0, '(' .. ARGV[4]) == 0 then
  missing = 'done'
end

local places = { now() }
for i = 5, #ARGV do
  local place = locate(reply, ARGV[i])
  if place then
    places[#places + 1] = place.stream == BACKLOG and GENERATE or place.stream
  elseif reply == RESULTS and redis.call('ZSCORE', done, ARGV[i]) then
    places[#places + 1] = 'done'
  else
    places[#places + 1] = missing
  end
end
return places
