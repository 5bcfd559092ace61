! The same collectives through each of Fortran's bindings. Rank r uses binding r mod BINDINGS, so
! calls through different ones must match each other. Every rank prints the results.

#define BODY \
    call MPI_Allreduce(MPI_IN_PLACE, sums, 2, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, e); \
    call MPI_Allreduce(MPI_IN_PLACE, truths, 2, MPI_LOGICAL, MPI_LAND, MPI_COMM_WORLD, e); \
    call MPI_Bcast(word, 5, MPI_CHARACTER, 1, MPI_COMM_WORLD, e); \
    call MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, all, 1, MPI_INTEGER, MPI_COMM_WORLD, e); \
    call MPI_Barrier(MPI_COMM_WORLD, e); \
    call MPI_Finalize(e)
#define START \
    call MPI_Init(e); \
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, e); \
    call fill()

module state
    implicit none
    double precision :: sums(2)
    logical :: truths(2)
    character(5) :: word
    integer :: all(3), rank, e
contains
    subroutine fill()
        sums = [1.5d0, dble(rank)]
        truths = [.true., rank /= 1]
        word = merge('hello', '?????', rank == 1)
        all = -1
        all(rank + 1) = 10 * rank
    end subroutine
end module

subroutine by_include()
    use state
    implicit none
    include 'mpif.h'
    START
    BODY
end subroutine

subroutine by_module()
    use state
    use mpi
    implicit none
    START
    BODY
end subroutine

#if BINDINGS == 3
subroutine by_f08()
    use state
    use mpi_f08
    implicit none
    START
    BODY
end subroutine
#endif

program bindings
    use state
    implicit none
    character(8) :: text
    call get_environment_variable('PRUN_RANK', text)
    read (text, *) rank
    select case (mod(rank, BINDINGS))
    case (0)
        call by_include()
    case (1)
        call by_module()
#if BINDINGS == 3
    case (2)
        call by_f08()
#endif
    end select
    print '(2f4.1, 2l2, 1x, a, 3i3)', sums, truths, word, all
end program
