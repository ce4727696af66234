"""Operations that run as prepared routines: products, the FFT, sorting and LAPACK."""
