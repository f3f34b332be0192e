"""Operations between ranks, whichever library makes them."""
