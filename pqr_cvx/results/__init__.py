"""What a fit returns: the ``Result`` class, and the functions behind its methods."""
