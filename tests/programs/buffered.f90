! Leaves output in Fortran's buffers at a checkpoint, and is then killed.
program buffered
  use stanchion
  implicit none

  if (stn_join() < 0) stop 1
  ! The unit is locked during this call.
  print '(i0)', stn_checkpoint()
  open (10, file="results")
  write (10, '(a)') "write"
  print '(a)', "print"
  if (stn_checkpoint() < 0) stop 2
  call kill(getpid(), 9)
end program
