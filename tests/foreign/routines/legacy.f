C     ROUTINES IN FIXED FORM, FOR THE TESTS OF DERIVATIVES="SOURCE".
      DOUBLE PRECISION FUNCTION SEARHO(S, T)
      IMPLICIT DOUBLE PRECISION (A-H,O-Z)
      DIMENSION A(4), B(3)
      DATA A /999.8D0, 6.8D-2, -9.1D-3, 1.0D-4/
      DATA B /8.2D-1, -4.1D-3, 7.6D-5/
      SEARHO = POLY(A, 4, T) + S * POLY(B, 3, T)
     &       - 5.7D-3 * S * DSQRT(DABS(S))
      END

      DOUBLE PRECISION FUNCTION POLY(C, N, X)
      DOUBLE PRECISION C(*), X
      POLY = C(N)
      DO 10 I = N - 1, 1, -1
   10 POLY = POLY * X + C(I)
      END

C     THE INCOMPLETE GAMMA FUNCTION, BY ITS SERIES.
      SUBROUTINE GAMINC(A, X, P, IERR)
      IMPLICIT DOUBLE PRECISION (A-H,O-Z)
      COMMON /WORK/ TERM, TOTAL
      IERR = 1
      IF (X) 30, 30, 10
   10 TERM = 1 / A
      TOTAL = TERM
      K = 0
   20 K = K + 1
      TERM = TERM * X / (A + K)
      TOTAL = TOTAL + TERM
      IF (K .GT. 200) GO TO 30
      IF (TERM .GT. 1D-17 * TOTAL) GO TO 20
      P = TOTAL * EXP(A * LOG(X) - X - LOG_GAMMA(A))
      IERR = 0
   30 RETURN
      END

C     GAUSSIAN ELIMINATION WITH PARTIAL PIVOTING. IT OVERWRITES A AND B.
      SUBROUTINE GAUSS(N, A, LDA, B)
      DOUBLE PRECISION A(LDA,*), B(*), T
      DO 40 K = 1, N
         L = K
         DO 10 I = K + 1, N
            IF (ABS(A(I,K)) .GT. ABS(A(L,K))) L = I
   10    CONTINUE
         DO 20 J = K, N
            T = A(L,J)
            A(L,J) = A(K,J)
   20    A(K,J) = T
         T = B(L)
         B(L) = B(K)
         B(K) = T
         DO 40 I = K + 1, N
            T = A(I,K) / A(K,K)
            DO 30 J = K + 1, N
   30       A(I,J) = A(I,J) - T * A(K,J)
            B(I) = B(I) - T * B(K)
   40 CONTINUE
      DO 60 K = N, 1, -1
         B(K) = B(K) / A(K,K)
         DO 60 I = 1, K - 1
   60 B(I) = B(I) - A(I,K) * B(K)
      END
